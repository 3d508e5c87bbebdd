"""The paths of a trained agent on the foraging map, for the report to draw."""

from watchlearn.models.results import GridPaths
from watchlearn_server.agents.base import Agent
from watchlearn_server.agents.sldrl.agent import Sldrl
from watchlearn_server.environments.foraging import ForagingTask
from watchlearn_server.training.evaluation import Evaluator


def trace_grid_paths(agent: Agent, task: ForagingTask, seed: int) -> GridPaths:
    evaluator = Evaluator(
        task, agent.get_policy(), seed, max_recorded_steps=task.max_evaluation_steps
    )
    (episode,) = evaluator.run_episodes("sketch", range(1), {})
    behaviours = []
    if isinstance(agent, Sldrl):
        memory = agent.memory
        for slot, start, actions in zip(
            memory.slots, memory.start_states, memory.actions, strict=True
        ):
            if slot.serial:
                behaviours.append(task.trace_path(task.get_cell(start), actions[: slot.length]))
    return GridPaths(
        map=task.options.map,
        target=task.get_target(seed),
        path=[task.get_cell(observation) for observation in episode.observations],
        behaviours=behaviours,
    )
