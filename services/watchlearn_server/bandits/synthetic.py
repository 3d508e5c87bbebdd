"""Simulated participants: a design's schedule, payoffs and demonstrations, played by a model."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from watchlearn.models.bandits import Design, Game, SimulatedParticipants
from watchlearn_server.bandits.estimators import TrainingConfig
from watchlearn_server.bandits.fitting import convert_values
from watchlearn_server.bandits.model_trials import FitContext, ModelTrials, RewardScale
from watchlearn_server.bandits.models import ModelDefinition, parse_model
from watchlearn_server.bandits.simulation import draw_payoffs
from watchlearn_server.bandits.solvers import Float64Array
from watchlearn_server.bandits.trials import OWN_TRIAL, Trials
from watchlearn_server.jit import Generator, IntArray

POINTS_PER_PAYOFF = 100
_BINARY_SCALE = RewardScale(0.5, 0.5, 0.0, 1.0, is_binary=True)


def _list_choosers(block: list[Game], pull_count: int, interleave: bool) -> list[int]:
    """Return each pull's chooser: OWN_TRIAL, or the index of its watch game in the block."""
    games = [[OWN_TRIAL if game == "play" else i] * pull_count for i, game in enumerate(block)]
    for i, pair in enumerate(itertools.pairwise(block)):
        if interleave and pair == ("watch", "play"):
            games[i], games[i + 1] = [i, OWN_TRIAL] * pull_count, []
    return [chooser for game in games for chooser in game]


def _create_trials(bandits: IntArray, choosers: IntArray, conditions: IntArray) -> Trials:
    zeros = np.zeros(len(bandits), np.int64)
    return Trials(
        participants=zeros,
        bandits=bandits,
        choosers=choosers,
        arms=zeros.copy(),
        rewards=zeros.astype(float),
        conditions=conditions,
        forced=zeros.astype(bool),
        row_numbers=np.arange(len(bandits)),
    )


class Schedule(NamedTuple):
    """The order of trials, which all participants share."""

    design: Design
    settings: SimulatedParticipants
    trials: Trials  # With no arms or rewards yet. Each watch game has its own chooser index.

    @staticmethod
    def create(design: Design, settings: SimulatedParticipants) -> Schedule:
        blocks = [block for block, _ in design.list_conditions()]
        choosers = [_list_choosers(b, design.pulls, settings.interleave) for b in blocks]
        lengths = [len(each) for each in choosers] * settings.repeats
        bandits = np.repeat(np.arange(len(lengths)), lengths)
        trials = _create_trials(
            bandits, np.tile(np.concatenate(choosers), settings.repeats), bandits % len(blocks)
        )
        return Schedule(design, settings, trials)

    def get_reward_scale(self) -> RewardScale:
        """For points, the mean and deviation of the rewards that guessing would get at first."""
        if self.settings.reward_sd is None:
            return _BINARY_SCALE
        weights = [group.arms for group in self.design.arms]
        lows, highs = POINTS_PER_PAYOFF * np.array([(g.low, g.high) for g in self.design.arms]).T
        mean = np.average((lows + highs) / 2, weights=weights)
        variances = ((lows + highs) / 2 - mean) ** 2 + (highs - lows) ** 2 / 12
        variance = np.average(variances, weights=weights) + self.settings.reward_sd**2
        return RewardScale(float(mean), float(variance**0.5), 0, POINTS_PER_PAYOFF, False)

    def _draw_payoff_paths(self, rng: np.random.Generator) -> Float64Array:
        """[trial, arm]: each bandit's payoffs, on a random walk that reflects at 0 and 1."""
        bandits = self.trials.bandits
        initial = draw_payoffs(self.design.arms, bandits[-1] + 1, rng)[bandits]
        walks = rng.normal(0, self.settings.drift, initial.shape).cumsum(axis=0)
        paths = initial + walks - walks[np.searchsorted(bandits, bandits)]
        return np.asarray(1 - abs(paths % 2 - 1))

    def _draw_rewards(self, payoffs: Float64Array, rng: np.random.Generator) -> Float64Array:
        if self.settings.reward_sd is None:
            return (rng.random(payoffs.shape) < payoffs).astype(float)
        return rng.normal(POINTS_PER_PAYOFF * payoffs, self.settings.reward_sd).round(2)

    def _simulate_teachers(
        self, payoffs: Float64Array, rewards: Float64Array, rng: np.random.Generator
    ) -> IntArray:
        """Return the demonstrated arms. For a teacher, a reward above the centre is a success."""
        trials, rows = self.trials, np.flatnonzero(~self.trials.is_own)
        teachers = [teacher for _, teacher in self.design.list_conditions()]
        games, is_shown = [], []
        for game_rows in rows.reshape(-1, self.design.pulls):
            experience = self.design.teachers[teachers[trials.conditions[game_rows[0]]]]
            practice = self._draw_rewards(np.tile(payoffs[game_rows[0]], (experience, 1)), rng)
            games.append(np.vstack([practice, rewards[game_rows]]))
            is_shown += [False] * experience + [True] * len(game_rows)
        if not games:
            return rows
        bandits = np.repeat(np.arange(len(games)), [len(game) for game in games])
        model = parse_model("thompson")
        context = FitContext([model], _BINARY_SCALE, TrainingConfig.from_design(self.design))
        teacher_trials = _create_trials(bandits, np.full(len(bandits), OWN_TRIAL), 0 * bandits)
        outcomes = np.where(np.vstack(games) > self.get_reward_scale().centre, 1.0, -1.0)
        arms, _ = ModelTrials(model, teacher_trials, context).simulate(
            np.zeros(1), [outcomes], Generator.from_labels(rng.integers(2**62))
        )
        return arms[0, is_shown]

    def draw_parameters(self, model: ModelDefinition, rng: np.random.Generator) -> dict[str, float]:
        ranges = {
            name: self.settings.parameters.get(name)
            or parameter.typical
            or (parameter.to_value(0.25), parameter.to_value(0.75))
            for name, parameter in model.parameters.items()
        }
        return {name: rng.uniform(low, high) for name, (low, high) in ranges.items()}

    def simulate_participant(
        self,
        model: ModelDefinition,
        parameters: dict[str, float],
        context: FitContext,
        rng: np.random.Generator,
    ) -> Trials:
        trials, is_own = Trials._make(map(np.copy, self.trials)), self.trials.is_own
        payoffs = self._draw_payoff_paths(rng)
        rewards, rows = self._draw_rewards(payoffs, rng), np.arange(len(is_own))
        is_seen = is_own | self.design.rewards_seen
        trials.arms[~is_own] = self._simulate_teachers(payoffs, rewards, rng)
        trials.rewards[:] = np.where(is_seen, rewards[rows, trials.arms], np.nan)
        arms, _ = ModelTrials(model, trials, context).simulate(
            convert_values(model, parameters),
            [context.rewards.standardise(rewards[is_own])],
            Generator.from_labels(rng.integers(2**62)),
        )
        trials.arms[is_own] = arms[0]
        trials.rewards[is_own] = rewards[rows, trials.arms][is_own]
        return trials

    def format_columns(self, trials: Trials) -> dict[str, list[Any]]:
        """Return `trials` as the columns that `watchlearn fit` reads."""
        names = [
            "-".join(block) + f" {teacher}" * ("watch" in block)
            for block, teacher in self.design.list_conditions()
        ]
        to_number = int if self.settings.reward_sd is None else float
        return {
            "condition": [names[index] for index in trials.conditions],
            "bandit": (trials.bandits + 1).tolist(),
            "trial": (trials.row_numbers + 1).tolist(),
            "who": np.where(trials.is_own, "self", "other").tolist(),
            "demonstrator": [None if i == OWN_TRIAL else i + 1 for i in trials.choosers.tolist()],
            "arm": trials.arms.tolist(),
            "reward": [None if np.isnan(r) else to_number(r) for r in trials.rewards],
            "arm_count": [self.design.arm_count] * len(trials.arms),
        }
