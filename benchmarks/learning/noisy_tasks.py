"""Two tasks whose returns vary much between episodes, with three operators each."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Inventory(gymnasium.Env):
    """Orders arrive after a day, and demand is Poisson around a level that drifts."""

    observation_space = spaces.Box(0, 100, (3,))  # Stock, units on order, and the demand level.
    action_space = spaces.Discrete(6)  # Orders of 0, 3 ... 15 units.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.float32([10, 0, self.np_random.uniform(3, 9)])
        return self.state, {}

    def step(self, action):
        stock, on_order, level = self.state.tolist()
        stock, order = min(stock + on_order, 100), 3 * int(action)
        sold = min(stock, self.np_random.poisson(level))
        level = np.clip(level + self.np_random.normal(0, 0.5), 2, 10)
        self.state = np.float32([stock - sold, order, level])
        return self.state, 4 * sold - order - 0.25 * (stock - sold), False, False, {}


def create_inventory_operators():
    def order_up_to(state, target):
        return int(np.clip(round((target - state[0] - state[1]) / 3), 0, 5))

    return [
        lambda state: order_up_to(state, 2 * state[2] + 4),
        lambda state: order_up_to(state, 7),
        lambda state: order_up_to(state, 45),
    ]


class Dispatch(gymnasium.Env):
    """A job is declined, or given to one of four machines. A mask forbids those that are busy."""

    SPEEDS = np.array([4, 2, 1, 1])
    observation_space = spaces.Box(0, 100, (6,))  # The job's size and value, and each busy time.
    action_space = spaces.Discrete(5)  # The last declines.

    def draw_job(self):
        job = [self.np_random.uniform(2, 24), min(self.np_random.exponential(10), 100)]
        mask = np.int8([*(self.busy_steps == 0), True])
        return np.float32([*job, *self.busy_steps]), {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.busy_steps = np.zeros(4)
        self.state, info = self.draw_job()
        return self.state, info

    def step(self, action):
        size, value = self.state[:2].tolist()
        reward = 0.0
        if action < 4:
            self.busy_steps[action] = np.ceil(size / self.SPEEDS[action])
            reward = value - 0.5 * self.busy_steps[action]
        self.busy_steps = np.maximum(self.busy_steps - 1, 0)
        self.state, info = self.draw_job()
        return self.state, reward, False, False, info


def create_dispatch_operators():
    def select_machine(state, min_rate, order):
        rates = state[1] / np.ceil(state[0] / Dispatch.SPEEDS)
        return next((i for i in order if state[2 + i] == 0 and rates[i] > min_rate), 4)

    return [
        lambda state: select_machine(state, 1.5, range(4)),
        lambda state: select_machine(state, 0, range(3, -1, -1)),
        lambda state: select_machine(state, 12, range(4)),
    ]


gymnasium.register("Inventory-v0", Inventory, max_episode_steps=40)
gymnasium.register("Dispatch-v0", Dispatch, max_episode_steps=50)
