"""`bandit-fit` jobs: a shard for each model's hierarchical fit, then one for each participant."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from watchlearn.errors import InvalidInput, LimitExceeded
from watchlearn.models.bandit_fits import ParticipantFit, TableReading, Trialwise
from watchlearn.models.bandit_results import BanditFitResult
from watchlearn.models.bandits import ROLES, BanditFitSpec
from watchlearn_server.analysis.bandit_groups import list_selections, summarise_group
from watchlearn_server.bandits.hierarchy import HierarchicalFit, Hierarchy
from watchlearn_server.bandits.model_trials import FitContext, ModelTrials, RewardScale
from watchlearn_server.bandits.models import (
    ModelDefinition,
    TableFeatures,
    parse_model,
    select_models,
)
from watchlearn_server.bandits.participant import Participant
from watchlearn_server.bandits.social_counts import create_training_config
from watchlearn_server.bandits.tables import read_trial_table
from watchlearn_server.bandits.trials import Labels, Trials, read_trials
from watchlearn_server.jit import derive_seed
from watchlearn_server.jobs.base import Inputs, Output, Plan, Shard
from watchlearn_server.serialization.arrays import decode_arrays, encode_arrays, encode_text
from watchlearn_server.serialization.checkpoints import Pages

MAX_TRIALWISE_VALUES = 10_000_000  # The result is one JSON document.
TRIALWISE_COLUMN_COUNT = 6  # Besides the values of the arms.


class ParticipantShard(Shard):
    def __init__(self, participant: Participant, spec: BanditFitSpec) -> None:
        self._participant, self._spec = participant, spec

    def run_in_chunks(self) -> Iterator[bool]:
        seed = derive_seed(self._spec.seed, self._participant.name.casefold())
        for progress in self._participant.fit_models(self._spec.restarts, seed):
            self.progress = progress
            yield False

    def get_output(self) -> Output:
        return Output(self._participant.get_fit().model_dump_json().encode())


class HierarchyShard(Shard):
    def __init__(
        self, model: ModelDefinition, trials: Trials, context: FitContext, seed: int
    ) -> None:
        self._model, self._trials, self._context, self._seed = model, trials, context, seed
        self._output = b""

    def run_in_chunks(self) -> Iterator[bool]:
        yield from (False for _ in self._context.prepare(self._model))
        trials = self._trials.select_rows(self._trials.arms >= 0)
        data = ModelTrials(self._model, trials, self._context)
        hierarchy = Hierarchy(data, trials.participants[-1] + 1, self._seed)
        for progress in hierarchy.run():
            self.progress = progress
            yield False
        self._output = hierarchy.summarise().model_dump_json().encode()

    def get_output(self) -> Output:
        return Output(self._output)


def _get_features(trials: Trials, labels: Labels) -> TableFeatures:
    demonstrations = trials.select_rows(~trials.is_own & (trials.arms >= 0))
    return TableFeatures(
        arm_count=len(labels.arms),
        is_binary=RewardScale.from_rewards(trials.rewards).is_binary,
        has_demonstrations=len(demonstrations.arms) > 0,
        has_demonstrator_rewards=not np.isnan(demonstrations.rewards).all(),
    )


def _resolve_trialwise(
    spec: BanditFitSpec, models: Sequence[str], trials: Trials, labels: Labels
) -> list[str] | None:
    value_count = int(trials.is_own.sum()) * (len(labels.arms) + TRIALWISE_COLUMN_COUNT)
    if spec.trialwise is None:
        return None if value_count <= MAX_TRIALWISE_VALUES else []
    names = list(dict.fromkeys(parse_model(name).name for name in spec.trialwise))
    for name in names:
        if name not in models:
            raise InvalidInput.at("trialwise", f"{name!r} is not fitted; add it to `models`")
    if value_count * len(names) > MAX_TRIALWISE_VALUES:
        raise LimitExceeded(
            f"trialwise would export {value_count * len(names):,} values, and the limit is "
            f"{MAX_TRIALWISE_VALUES:,}; name fewer models, or split the table"
        )
    return names


def _decode_trials(content: bytes) -> tuple[Trials, Labels]:
    arrays = decode_arrays(content)
    labels = Labels.model_validate_json(arrays.pop("labels").tobytes())
    if "forced" not in arrays:  # Version 0.1.0 stored rewards as 1, 0, or -1 if unseen.
        rewards = arrays["rewards"]
        arrays["rewards"] = np.where(rewards < 0, np.nan, rewards)
        arrays["forced"] = np.zeros(len(rewards), bool)
        arrays["row_numbers"] = np.zeros(len(rewards), np.int64)
    return Trials(**arrays), labels


class BanditFitPlan(Plan):
    releases_gil = True

    @staticmethod
    def resolve(spec: BanditFitSpec, inputs: Inputs) -> BanditFitSpec:
        table = read_trial_table(inputs.load_trial_file(spec.trials, "trials"), spec)
        trials, labels = read_trials(table, spec.codes)
        inputs["trials"] = encode_arrays(
            trials._asdict() | {"labels": encode_text(labels.model_dump_json())}
        )
        models = select_models(spec.models, spec.solvers, _get_features(trials, labels))
        arms = labels.arms if labels.has_shared_arms else []
        return spec.model_copy(
            update={
                "columns": {role: table.get_names(role) for role in ROLES},
                "codes": spec.codes.model_copy(update={"arms": arms}),
                "models": models,
                "trialwise": _resolve_trialwise(spec, models, trials, labels),
            }
        )

    def __init__(self, spec: BanditFitSpec, inputs: Mapping[str, bytes]) -> None:
        self._trials, self._labels = trials, labels = _decode_trials(inputs["trials"])
        if spec.models is None:  # Queued by version 0.1.0, with a shard for each participant only.
            names = select_models(["random"], spec.solvers, _get_features(trials, labels))
            spec = spec.model_copy(update={"models": names, "hierarchical": False, "trialwise": []})
        self._spec, models = spec, [parse_model(name) for name in spec.models or ()]
        self._context = FitContext(
            models,
            RewardScale.from_rewards(trials.rewards),
            create_training_config(trials, len(labels.arms)),
        )
        is_hierarchical = spec.hierarchical and len(labels.participants) > 1
        self._hierarchical_models = [m for m in models if m.parameters and is_hierarchical]
        self.shards = len(self._hierarchical_models) + len(labels.participants)

    def _create_participant(self, index: int) -> Participant:
        return Participant(self._trials.select_participant(index), self._labels, self._context)

    def open(self, shard: int, checkpoint: Pages) -> Shard:
        if shard < len(self._hierarchical_models):
            model = self._hierarchical_models[shard]
            seed = derive_seed(self._spec.seed, "hierarchy")
            return HierarchyShard(model, self._trials, self._context, seed)
        participant = self._create_participant(shard - len(self._hierarchical_models))
        return ParticipantShard(participant, self._spec)

    def summarize(self, outputs: Sequence[bytes]) -> BanditFitResult:
        labels, context, model_count = self._labels, self._context, len(self._hierarchical_models)
        participants = list(map(ParticipantFit.model_validate_json, outputs[model_count:]))
        bounds = {
            name: {key: (each.low, each.high) for key, each in model.parameters.items()}
            for name, model in context.models.items()
        }
        group = {fit.model: fit for fit in summarise_group(participants, bounds, labels.conditions)}
        for model, output in zip(self._hierarchical_models, outputs, strict=False):
            hierarchical = HierarchicalFit.model_validate_json(output)
            group[model.name].population = hierarchical.population
            for participant, estimates in zip(participants, hierarchical.participants, strict=True):
                participant.models[model.name].hierarchical = estimates
        # Shards that version 0.1.0 finished have no AIC.
        has_criteria = all(fit.aic is not None for fit in group.values())
        best = context.models[next(iter(group))]
        nested_models = [m.name for m in context.models.values() if m.family == best.family]
        selections = list_selections(participants, nested_models, labels.conditions)
        exported = [best.name] if self._spec.trialwise is None else self._spec.trialwise
        return BanditFitResult(
            spec=self._spec,
            participants=participants,
            group=list(group.values()),
            selection=list(selections) if has_criteria else [],
            reading=TableReading(
                arms=labels.arms,
                unused_columns=labels.unused_columns,
                reward_centre=context.rewards.centre,
                reward_scale=context.rewards.scale,
            ),
            trialwise=list(self._trace_models(exported, participants)),
        )

    def _trace_models(
        self, models: Sequence[str], fits: Sequence[ParticipantFit]
    ) -> Iterator[Trialwise]:
        for name in models:
            for index, fit in enumerate(fits):
                participant = self._create_participant(index)
                yield participant.trace(self._context.models[name], fit.models[name].parameters)
