"""A game with Atari's preprocessed observations, whose steps take almost no time."""

import gymnasium
import numpy as np

CELL_PIXELS, CELL_COUNT = 7, 12


class Catch(gymnasium.Env):
    """A paddle must catch three falling balls. Noise in the top row makes every frame unique."""

    observation_space = gymnasium.spaces.Box(0, 255, (CELL_PIXELS * CELL_COUNT,) * 2, np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.paddle_column, self.ball_count = CELL_COUNT // 2, 0
        self.drop_ball()
        return self.draw_frame(), {}

    def step(self, action):
        self.paddle_column = min(max(self.paddle_column + int(action) - 1, 0), CELL_COUNT - 1)
        self.ball_row += 1
        reward = 0.0
        if self.ball_row == CELL_COUNT - 1:
            reward = 1.0 if self.ball_column == self.paddle_column else -1.0
            self.drop_ball()
        return self.draw_frame(), reward, self.ball_count > 3, False, {}

    def drop_ball(self):
        self.ball_row, self.ball_column = 0, self.np_random.integers(CELL_COUNT)
        self.ball_count += 1

    def draw_frame(self):
        frame = np.zeros(self.observation_space.shape, np.uint8)
        cells = frame.reshape(CELL_COUNT, CELL_PIXELS, CELL_COUNT, CELL_PIXELS)
        cells[self.ball_row, :, self.ball_column] = cells[-1, :, self.paddle_column] = 255
        frame[0] = self.np_random.integers(16, size=len(frame))
        return frame


def create_stacked_env():
    """Observations of 4 by 84 by 84 pixels."""
    return gymnasium.wrappers.FrameStackObservation(Catch(), 4)
