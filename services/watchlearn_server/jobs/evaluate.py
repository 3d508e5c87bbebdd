"""`evaluate` jobs. A shard is a range of episodes of one seed."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence

from pydantic import TypeAdapter

from watchlearn.errors import InvalidInput, JobFailed
from watchlearn.models.results import Episode, EvaluateResult
from watchlearn.models.specs import EvaluateSpec
from watchlearn_server.analysis.statistics import mean_estimate
from watchlearn_server.environments import create_task
from watchlearn_server.environments.base import Task
from watchlearn_server.jobs.base import Inputs, Output, Plan, Shard
from watchlearn_server.serialization.agent_files import SavedAgent
from watchlearn_server.serialization.checkpoints import Pages
from watchlearn_server.training import video
from watchlearn_server.training.evaluation import Evaluator

EPISODES_PER_SHARD = 50
MAX_EPISODES = 1_000_000
MAX_RECORDED_VALUES = 20_000_000
MIN_RECORDED_STEPS = 10_000  # Of one episode, if the environment allows it to be that long.
_EPISODES = TypeAdapter(list[Episode])


def _get_max_recorded_steps(task: Task) -> int:
    """Over all the episodes of a job."""
    return MAX_RECORDED_VALUES // (task.spaces.observation.size + task.spaces.action.row_size + 1)


class EvaluateShard(Shard):
    def __init__(
        self, task: Task, saved: SavedAgent, seed: int, indices: range, max_recorded_steps: int
    ) -> None:
        self._max_steps = max_recorded_steps or task.max_evaluation_steps
        if self._max_steps < task.max_evaluation_steps:
            # An episode that is too long to record fails the job, so it need not run to its end.
            task = copy.copy(task)
            task.max_evaluation_steps = max_recorded_steps = self._max_steps + 1
        self._evaluator = Evaluator(task, saved.load_policy(), seed, max_recorded_steps)
        self._wrapper_state, self._action_space = saved.wrapper_state, task.spaces.action
        self._seed, self._indices = seed, indices
        self._episodes: list[Episode] = []

    def run_in_chunks(self) -> Iterator[bool]:
        results = self._evaluator.run_episodes("evaluate", self._indices, self._wrapper_state)
        for index, result in zip(self._indices, results, strict=True):
            if result.length > self._max_steps:
                raise JobFailed(
                    f"episode {index} has over {self._max_steps:,} steps, which is all that this "
                    "job can record for each; evaluate fewer episodes, or leave out `record`"
                )
            episode = Episode(
                seed=self._seed,
                episode=index,
                score=result.score,
                length=result.length,
                capped=result.is_capped,
            )
            if len(result.actions):
                episode.observations = result.observations.tolist()
                episode.actions = self._action_space.decode_actions(result.actions).tolist()
                episode.rewards = result.rewards.tolist()
            self._episodes.append(episode)
            self.progress = len(self._episodes) / len(self._indices)
            yield False

    def get_output(self) -> Output:
        return Output(_EPISODES.dump_json(self._episodes))


class EvaluatePlan(Plan):
    @staticmethod
    def resolve(spec: EvaluateSpec, inputs: Inputs) -> EvaluateSpec:
        description = inputs.load_agent(spec.agent, "agent").description
        env = spec.env or description.env
        if env is None:
            raise InvalidInput.at("env", "no job trained this agent, so name an environment")
        if bins := getattr(description.spaces.action, "bins", None):
            env = env.model_copy(update={"options": {"bins": bins} | env.options})
        task = create_task(env)
        if spec.video:
            video.check_can_render(task)
        task.spaces.check_compatible(
            description.spaces.widen_actions_to(task.spaces), "agent", "the saved agent"
        )
        episodes = spec.episodes or task.evaluation_episodes
        seeds = spec.seeds or [description.seed]
        resolved = spec.model_copy(update={"env": env, "episodes": episodes, "seeds": seeds})
        episode_count = episodes * len(resolved.seed_list)
        if episode_count > MAX_EPISODES:
            raise InvalidInput.at("episodes", f"a job may have {MAX_EPISODES:,} over all its seeds")
        length = min(task.max_evaluation_steps, MIN_RECORDED_STEPS)
        max_count = max(_get_max_recorded_steps(task) // length, 1)
        if spec.record and episode_count > max_count:
            raise InvalidInput.at("record", f"{max_count:,} episodes of this size at most")
        return resolved

    def __init__(self, spec: EvaluateSpec, inputs: Mapping[str, bytes]) -> None:
        assert spec.env is not None, "the spec is resolved"
        self._spec, self._inputs, self._task = spec, inputs, create_task(spec.env)
        self._seeds, self._episodes = spec.seed_list, range(spec.episodes or 1)
        self._shards_per_seed = math.ceil(len(self._episodes) / EPISODES_PER_SHARD)
        self.shards = len(self._seeds) * self._shards_per_seed
        self.releases_gil, self.env = self._task.compiled, spec.env.id

    def _load_saved_agent(self) -> SavedAgent:
        return SavedAgent.parse(self._inputs[f"agent:{self._spec.agent}"])

    def open(self, shard: int, checkpoint: Pages) -> Shard:
        seed_index, batch = divmod(shard, self._shards_per_seed)
        indices = self._episodes[batch * EPISODES_PER_SHARD :][:EPISODES_PER_SHARD]
        saved, recorded_steps = self._load_saved_agent(), 0
        task = self._task.with_spaces(saved.description.spaces)
        if self._spec.record:
            share = _get_max_recorded_steps(task) // (len(self._seeds) * len(self._episodes))
            recorded_steps = min(max(share, MIN_RECORDED_STEPS), task.max_evaluation_steps)
        return EvaluateShard(task, saved, self._seeds[seed_index], indices, recorded_steps)

    def summarize(self, outputs: Sequence[bytes]) -> EvaluateResult:
        episodes = [episode for output in outputs for episode in _EPISODES.validate_json(output)]
        saved = self._load_saved_agent()
        return EvaluateResult(
            spec=self._spec,
            metric=self._task.metric,
            score=mean_estimate([episode.score for episode in episodes]),
            episodes=episodes,
            copying=bool(saved.load_policy().is_clone),
            video=video.record_video(self._task, saved, self._seeds[0])
            if self._spec.video
            else None,
        )
