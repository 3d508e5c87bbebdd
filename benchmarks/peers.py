"""Prints the result of one peer's benchmark: peers.py FUNCTION [JSON_ARGUMENT]...

The `time_` functions return microseconds for each step, without compilation or warm-up. The
`train_` functions return a step count, and the caller times the whole process.
"""

import importlib
import json
import sys
import warnings

import workload
from timing import time_fastest_call


def create_model(module_name, algorithm, policy, env, seed=0, device="cpu", **settings):
    """`module_name` is stable_baselines3 or sbx, which share one API."""
    import torch

    torch.set_num_threads(1)
    model_class = getattr(importlib.import_module(module_name), algorithm)
    return model_class(policy, env, device=device, seed=seed, **settings)


def time_model_step(model, warm_up_steps, steps):
    model.learn(warm_up_steps)
    seconds = time_fastest_call(lambda: model.learn(steps, reset_num_timesteps=False), 3)
    return seconds / steps * 1e6


def train_to_target(model, env_id, target, eval_interval, eval_episodes, max_steps):
    """Steps until the mean return of `eval_episodes` deterministic episodes reaches `target`."""
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
    from stable_baselines3.common.env_util import make_vec_env

    callback = EvalCallback(
        make_vec_env(env_id, seed=model.seed + 1000),
        callback_on_new_best=StopTrainingOnRewardThreshold(target),
        n_eval_episodes=eval_episodes,
        eval_freq=eval_interval,
        deterministic=True,
        verbose=0,
    )
    return model.learn(max_steps, callback).num_timesteps


def create_sb3_dqn(policy, env, batch_size, policy_kwargs, **overrides):
    settings = {
        "learning_rate": workload.LEARNING_RATE,
        "buffer_size": workload.REPLAY_SIZE,
        "learning_starts": workload.LEARNING_STARTS,
    }
    return create_model(
        "stable_baselines3",
        "DQN",
        policy,
        env,
        gamma=workload.GAMMA,
        target_update_interval=workload.TARGET_SYNC,
        exploration_initial_eps=workload.EPSILON,
        exploration_final_eps=workload.EPSILON,
        batch_size=batch_size,
        train_freq=1,
        policy_kwargs=policy_kwargs,
        **settings | overrides,
    )


def time_sb3_dqn_step(width, batch_size, steps=1500):
    model = create_sb3_dqn("MlpPolicy", "CartPole-v1", batch_size, {"net_arch": [width, width]})
    return time_model_step(model, 300, steps)


def time_sb3_pixel_step(steps=500):
    import torch
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    class ConvExtractor(BaseFeaturesExtractor):
        def __init__(self, space):
            layers, channels = [], space.shape[0]
            for filters, size, stride in workload.CONV_LAYERS:
                layers += [torch.nn.Conv2d(channels, filters, size, stride), torch.nn.ReLU()]
                channels = filters
            layers = torch.nn.Sequential(*layers, torch.nn.Flatten())
            super().__init__(space, layers(torch.zeros(1, *space.shape)).shape[1])
            self.layers = layers

        def forward(self, images):
            return self.layers(images)

    policy_kwargs = {"features_extractor_class": ConvExtractor, "net_arch": [workload.HEAD_WIDTH]}
    env = workload.create_pixel_env()
    model = create_sb3_dqn("CnnPolicy", env, workload.PIXEL_BATCH_SIZE, policy_kwargs)
    return time_model_step(model, 300, steps)


def time_sb3_nature_step(device, steps):
    from catch import create_stacked_env

    settings = workload.get_nature_dqn_settings(device)
    model = create_sb3_dqn(
        "CnnPolicy",
        create_stacked_env(),
        settings["batch_size"],
        policy_kwargs={},
        device=device,
        learning_rate=settings["learning_rate"],
        buffer_size=settings["replay_size"],
        learning_starts=settings["learning_starts"],
    )
    return time_model_step(model, settings["learning_starts"] + 20, steps)


def time_sb3_prediction(call_count):
    model = create_sb3_dqn("MlpPolicy", "CartPole-v1", 64, {"net_arch": [64, 64]})
    observations = [model.env.reset()[0]] * call_count
    seconds = time_fastest_call(
        lambda: [model.predict(x, deterministic=True) for x in observations], 5
    )
    return seconds / call_count * 1e6


def train_sb3_dqn_to_target(seed, max_steps=50_000):
    """With RL Baselines3 Zoo's settings, and the same evaluation schedule as ours."""
    model = create_model(
        "stable_baselines3",
        "DQN",
        "MlpPolicy",
        "CartPole-v1",
        seed,
        learning_rate=2.3e-3,
        batch_size=64,
        buffer_size=100_000,
        learning_starts=1000,
        gamma=0.99,
        target_update_interval=10,
        train_freq=256,
        gradient_steps=128,
        exploration_fraction=0.16,
        exploration_final_eps=0.04,
        policy_kwargs={"net_arch": [256, 256]},
    )
    return train_to_target(
        model, "CartPole-v1", target=475, eval_interval=2000, eval_episodes=20, max_steps=max_steps
    )


def time_sac_step(module_name, width, batch_size, steps):
    model = create_model(
        module_name,
        "SAC",
        "MlpPolicy",
        workload.CONTINUOUS_ENV,
        batch_size=batch_size,
        learning_starts=workload.SAC_LEARNING_STARTS,
        train_freq=1,
        gradient_steps=1,
        policy_kwargs={"net_arch": [width, width]},
    )
    return time_model_step(model, workload.SAC_WARM_UP_STEPS, steps)


def time_sb3_ppo_step():
    settings = workload.PPO_SETTINGS
    model = create_model(
        "stable_baselines3",
        "PPO",
        "MlpPolicy",
        workload.CONTINUOUS_ENV,
        n_steps=settings["rollout_steps"],
        batch_size=settings["batch_size"],
        n_epochs=settings["epochs"],
        policy_kwargs={"net_arch": settings["hidden"]},
    )
    return time_model_step(model, model.n_steps, model.n_steps)


def train_sac_to_target(module_name, env_id, target, eval_interval, eval_episodes, seed):
    """With the library's defaults. It has no step limit, so the caller must set a timeout."""
    model = create_model(module_name, "SAC", "MlpPolicy", env_id, seed)
    return train_to_target(model, env_id, target, eval_interval, eval_episodes, sys.maxsize)


def time_rejax_dqn_step(width, batch_size):
    """The fastest of one seed and of several seeds, vectorised."""
    import jax
    from rejax import DQN

    warnings.filterwarnings("ignore", "Explicitly requested dtype")

    def time_step(seed_count):
        steps = max(1_000_000 // (width * seed_count), 500)
        algorithm = DQN.create(
            env="CartPole-v1",
            total_timesteps=steps,
            eval_freq=steps,
            num_envs=1,
            num_epochs=1,
            ddqn=False,
            learning_rate=workload.LEARNING_RATE,
            gamma=workload.GAMMA,
            buffer_size=workload.REPLAY_SIZE,
            fill_buffer=workload.LEARNING_STARTS,
            target_update_freq=workload.TARGET_SYNC,
            eps_start=workload.EPSILON,
            eps_end=workload.EPSILON,
            batch_size=batch_size,
            agent="QNetwork",
            agent_kwargs={"activation": "relu"},
        )
        # `DQN.create` ignores `hidden_layer_sizes` in `agent_kwargs`.
        network = algorithm.agent.clone(hidden_layer_sizes=(width, width))
        algorithm = algorithm.replace(agent=network, eval_callback=lambda *_: ())
        keys = jax.random.split(jax.random.PRNGKey(0), seed_count)
        train = jax.jit(jax.vmap(algorithm.train) if seed_count > 1 else algorithm.train)
        keys = keys if seed_count > 1 else keys[0]
        jax.block_until_ready(train(keys))
        seconds = time_fastest_call(lambda: jax.block_until_ready(train(keys)), 2)
        return seconds / (steps * seed_count) * 1e6

    return min(map(time_step, (1, 16, 120) if width <= 64 else (1, 8)))


def time_mabwiser_pull(arm_count, pull_count):
    import numpy as np
    from mabwiser.mab import MAB, LearningPolicy

    rng, game_count = np.random.default_rng(0), 20

    def run_games():
        for _ in range(game_count):
            payoffs = rng.random(arm_count)
            learner = MAB(list(range(arm_count)), LearningPolicy.ThompsonSampling())
            learner.fit([], [])
            for _ in range(pull_count):
                arm = learner.predict()
                learner.partial_fit([arm], [int(rng.random() < payoffs[arm])])

    return time_fastest_call(run_games, 3) / (game_count * pull_count) * 1e6


if __name__ == "__main__":
    function_name, *arguments = sys.argv[1:]
    print(globals()[function_name](*map(json.loads, arguments)))
