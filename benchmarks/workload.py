"""The settings that watchlearn and its peers share. DQN and SAC do one update for each step."""

LEARNING_RATE, GAMMA = 0.001, 0.99
REPLAY_SIZE, TARGET_SYNC, LEARNING_STARTS = 10_000, 100, 64
EPSILON = 0.05

CONV_LAYERS, HEAD_WIDTH, PIXEL_BATCH_SIZE = [[16, 8, 4], [32, 4, 2]], 128, 32

# The network of Mnih et al. 2015. The replay buffer is filled first, and that is not timed.
NATURE_CONV_LAYERS, NATURE_HEAD_WIDTH = [[32, 8, 4], [64, 4, 2], [64, 3, 1]], 512
FRAME_REPLAY_SIZE, FRAME_PREFILL_STEPS = 100_000, 20_000

CONTINUOUS_ENV = "Hopper-v5"
SAC_LEARNING_STARTS = 128
SAC_WARM_UP_STEPS = 300  # Untimed. It exceeds SAC_LEARNING_STARTS, so every timed step updates.
PPO_SETTINGS = {  # Stable-Baselines3's defaults.
    "algorithm": "ppo",
    "hidden": [64, 64],
    "batch_size": 64,
    "rollout_steps": 2048,
    "epochs": 10,
}


def get_dqn_settings(width, batch_size):
    return {
        "algorithm": "dqn",
        "hidden": [width, width],
        "batch_size": batch_size,
        "learning_rate": LEARNING_RATE,
        "gamma": GAMMA,
        "replay_size": REPLAY_SIZE,
        "target_sync": TARGET_SYNC,
        "learning_starts": LEARNING_STARTS,
        "epsilon_start": EPSILON,
        "epsilon_end": EPSILON,
        "train_every": 1,
        "n_step": 1,
        "max_hold": 1,
        "scale_observations": False,
    }


def get_nature_dqn_settings(device):
    return get_dqn_settings(NATURE_HEAD_WIDTH, PIXEL_BATCH_SIZE) | {
        "conv": NATURE_CONV_LAYERS,
        "hidden": [NATURE_HEAD_WIDTH],
        "device": device,
        "learning_rate": 0.0001,
        "replay_size": FRAME_REPLAY_SIZE,
        "learning_starts": FRAME_PREFILL_STEPS,
    }


def get_sac_settings(width, batch_size):
    return {
        "algorithm": "sac",
        "hidden": [width, width],
        "batch_size": batch_size,
        "train_every": 1,
        "learning_starts": SAC_LEARNING_STARTS,
        "n_step": 1,
        "critic_norm": False,
    }


def create_pixel_env():
    """MiniGrid's empty room, from a random start, as 56 by 56 pixels of the agent's own view."""
    import gymnasium
    from minigrid.wrappers import ImgObsWrapper, RGBImgPartialObsWrapper

    return ImgObsWrapper(RGBImgPartialObsWrapper(gymnasium.make("MiniGrid-Empty-Random-5x5-v0")))
