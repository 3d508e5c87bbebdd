"""`bandit` jobs with `participants`. Each shard simulates one participant, and may fit it."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from watchlearn.errors import InvalidInput
from watchlearn.models.bandit_recovery import SimulatedParticipant
from watchlearn.models.bandit_results import BanditResult
from watchlearn.models.bandits import BanditSpec, SimulatedParticipants
from watchlearn.models.base import format_suggestion
from watchlearn_server.analysis.bandit_recovery import summarise_recovery
from watchlearn_server.bandits.fitting import Fit, Fitter
from watchlearn_server.bandits.model_trials import FitContext, ModelTrials
from watchlearn_server.bandits.models import (
    ModelDefinition,
    TableFeatures,
    parse_model,
    select_models,
)
from watchlearn_server.bandits.social_counts import create_training_config
from watchlearn_server.bandits.synthetic import Schedule
from watchlearn_server.jit import derive_seed
from watchlearn_server.jobs.base import Inputs, Output, Plan, Shard
from watchlearn_server.serialization.checkpoints import Pages

MAX_ROWS = 2_000_000
MAX_PAYOFFS = 10_000_000  # Of one participant: pulls, with the teachers' practice, times arms.
RESTARTS = 5


class SimulationShard(Shard):
    def __init__(
        self, name: str, model: ModelDefinition, schedule: Schedule, context: FitContext, seed: int
    ) -> None:
        self._name, self._model, self._seed = name, model, seed
        self._schedule, self._context = schedule, context
        self._output = b""

    def run_in_chunks(self) -> Iterator[bool]:
        schedule, context, rng = self._schedule, self._context, np.random.default_rng(self._seed)
        yield from (False for _ in context.prepare(self._model))
        parameters = schedule.draw_parameters(self._model, rng)
        trials = schedule.simulate_participant(self._model, parameters, context, rng)
        fits: dict[str, Fit] = {}
        for model in context.models.values() if schedule.settings.recover else ():
            yield from (False for _ in context.prepare(model))
            data = ModelTrials(model, trials, context)
            fitter = Fitter(data, context.arm_count, RESTARTS, self._seed)
            fits[model.name] = fitter.fit(baseline=fits.get(model.baseline or ""))
            self.progress = len(fits) / len(context.models)
            yield False
        participant = SimulatedParticipant(
            participant=self._name,
            model=self._model.name,
            parameters=parameters,
            trials=schedule.format_columns(trials),
            fits={name: fit.summary for name, fit in fits.items()},
        )
        self._output = participant.model_dump_json().encode()

    def get_output(self) -> Output:
        return Output(self._output)


def _check_parameters(settings: SimulatedParticipants, models: Sequence[ModelDefinition]) -> None:
    known_names = dict.fromkeys(name for model in models for name in model.parameters)
    for name, (low, high) in settings.parameters.items():
        field = f"participants.parameters.{name}"
        if name not in known_names:
            hint = format_suggestion(name, known_names)
            raise InvalidInput.at(field, f"no simulated model has this parameter; {hint}")
        for parameter in (model.parameters[name] for model in models if name in model.parameters):
            if not parameter.low <= low <= high <= parameter.high:
                raise InvalidInput.at(
                    field,
                    f"should be a value or an increasing range from {parameter.low:g} to "
                    f"{parameter.high:g}, not [{low:g}, {high:g}]",
                )


def _check_size(spec: BanditSpec, settings: SimulatedParticipants, model_count: int) -> None:
    design, conditions = spec.design, spec.design.list_conditions()
    row_count = settings.repeats * design.pulls * sum(len(block) for block, _ in conditions)
    if (total := row_count * settings.count * model_count) > MAX_ROWS:
        raise InvalidInput.at(
            "participants", f"the table would have {total:,} rows, and the limit is {MAX_ROWS:,}"
        )
    practice = sum(block.count("watch") * design.teachers.get(t, 0) for block, t in conditions)
    if (total := (row_count + settings.repeats * practice) * design.arm_count) > MAX_PAYOFFS:
        raise InvalidInput.at(
            "participants",
            f"each participant would need {total:,} payoffs, and the limit is {MAX_PAYOFFS:,}",
        )


class ParticipantsPlan(Plan):
    releases_gil = True

    @staticmethod
    def resolve(spec: BanditSpec, inputs: Inputs) -> BanditSpec:
        design, settings = spec.design, spec.participants or SimulatedParticipants()
        has_demonstrations = any("watch" in block for block in design.blocks)
        features = TableFeatures(
            design.arm_count,
            is_binary=settings.reward_sd is None,
            has_demonstrations=has_demonstrations,
            has_demonstrator_rewards=has_demonstrations and design.rewards_seen,
        )
        names = select_models(settings.models, None, features)
        if settings.models and not settings.recover:  # No comparison needs the baselines.
            names = list(dict.fromkeys(parse_model(name).name for name in settings.models))
        _check_parameters(settings, [parse_model(name) for name in names])
        _check_size(spec, settings, len(names))
        participants = settings.model_copy(update={"models": names})
        return spec.model_copy(update={"participants": participants})

    def __init__(self, spec: BanditSpec, inputs: Mapping[str, bytes]) -> None:
        self._spec, self._settings = spec, spec.participants or SimulatedParticipants()
        self._models = [parse_model(name) for name in self._settings.models or ()]
        self._schedule = schedule = Schedule.create(spec.design, self._settings)
        config = create_training_config(schedule.trials, spec.design.arm_count)
        self._context = FitContext(self._models, schedule.get_reward_scale(), config)
        self.shards = len(self._models) * self._settings.count

    def open(self, shard: int, checkpoint: Pages) -> Shard:
        model_index, index = divmod(shard, self._settings.count)
        model = self._models[model_index]
        seed = derive_seed(self._spec.seed, model.name, index)
        return SimulationShard(f"sim{shard + 1}", model, self._schedule, self._context, seed)

    def summarize(self, outputs: Sequence[bytes]) -> BanditResult:
        participants = list(map(SimulatedParticipant.model_validate_json, outputs))
        recovery = summarise_recovery(participants) if self._settings.recover else None
        return BanditResult(
            spec=self._spec, models=[], participants=participants, recovery=recovery
        )
