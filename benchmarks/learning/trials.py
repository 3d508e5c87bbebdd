"""One run of one agent, to its target or its step limit. Results are cached on disk."""

import hashlib
import json
import os

import joblib
import numpy as np

import watchlearn
from learning import tasks
from learning.training_run import TrainingRun

EARLY_GROWTH, GROWTH = 1.2, 1.07  # From one checkpoint to the next, before and after step 1,000.
EVALUATION_EPISODES = 20
RANKING_STEP = 10_000


def record_teacher(directory, task_name, teacher, recording_index):
    """Return the recording's path and the teacher's mean score. An existing one is reused."""
    path = directory / f"{task_name} {teacher} {recording_index}.npz"
    score_path = path.with_suffix(".json")
    if not score_path.exists():
        env = tasks.create_recording_env(task_name, recording_index)
        policy = tasks.create_teacher_policy(
            task_name, teacher, recording_index, env.action_space.n
        )
        temporary_path, episode_count = path.with_suffix(f".{os.getpid()}"), 5
        while True:
            dataset = watchlearn.record(
                env, policy, episode_count, temporary_path, seed=10**4 * recording_index
            )
            if dataset.steps >= tasks.DEMONSTRATION_STEPS:
                break
            episode_count = episode_count * tasks.DEMONSTRATION_STEPS // dataset.steps + 1
        is_foraging = task_name == "foraging"
        score = dataset.steps / episode_count if is_foraging else np.mean(dataset.returns)
        temporary_path.replace(path)
        temporary_path.write_text(json.dumps(score))
        temporary_path.replace(score_path)
    return path, json.loads(score_path.read_text())


def get_recording_index(task_name, seed):
    recording_count = tasks.RECORDING_COUNT * (5 if task_name == "foraging" else 1)
    return seed % recording_count + (1000 if seed >= tasks.FIRST_TUNING_SEED else 0)


def get_teachers(condition, seed):
    if condition == "mixed":
        bad_teachers, expert_index = tasks.MIXED_BAD_TEACHERS, seed % 5
        return [*bad_teachers[:expert_index], "expert", *bad_teachers[expert_index:]]
    return [] if condition == "none" else [condition]


def create_run(directory, task_name, condition, settings, seed):
    recording_index, teachers = get_recording_index(task_name, seed), []
    for teacher in get_teachers(condition, seed):
        recorded_teacher, noise = ("expert", 0.5) if teacher == "half-random" else (teacher, 0.0)
        path, _ = record_teacher(directory, task_name, recorded_teacher, recording_index)
        teachers.append({"kind": "dataset", "path": path, "noise": noise})
    env_spec = tasks.create_env_spec(task_name, recording_index)
    spec = {"env": env_spec, "steps": tasks.TASKS[task_name].max_steps, "teachers": teachers}
    return TrainingRun(spec, settings, seed)


def is_target_unreachable(task, scores, episode_count):
    """True if the remaining episodes cannot make up for `scores`, or the first two are far off."""
    if len(scores) == 2 and max(scores) <= task.target - 2 * (task.max_score - task.target):
        return True
    max_total = sum(scores) + (episode_count - len(scores)) * task.max_score
    return max_total < episode_count * task.target


def evaluate_policy(run, task, step):
    """The mean greedy score, or None if the evaluation stops early. The last one never does."""
    episode_count, scores = min(EVALUATION_EPISODES, run.max_evaluation_episodes), []
    may_stop_early = task.max_score and step < task.max_steps
    for score in run.evaluate_episodes(step, episode_count):
        scores.append(score)
        if may_stop_early and is_target_unreachable(task, scores, episode_count):
            return None
    return sum(scores) / episode_count


def run_trial(directory, task_name, condition, settings, seed):
    """The result has `steps` to the target (or None) and the last `score`.

    For some conditions it also has the teacher that is ranked `first`, or whether the agent ends
    `above` its teacher.
    """
    task, run = tasks.TASKS[task_name], create_run(directory, task_name, condition, settings, seed)
    target = run.get_optimal_score() if task.target == "optimal" else task.target
    step, result = 4, {"steps": None}
    needs_ranking = condition == "mixed" and settings["algorithm"] == "trust"
    while step < task.max_steps and (not result["steps"] or needs_ranking):
        growth = GROWTH if step > 1000 else EARLY_GROWTH
        step = min(max(int(step * growth), step + 1), task.max_steps)
        run.train_until(step)
        if needs_ranking and step >= RANKING_STEP:
            result["first"] = get_teachers(condition, seed)[np.argmax(run.get_teacher_trust())]
            needs_ranking = False
        if not result["steps"]:
            result["score"] = evaluate_policy(run, task, step)
            if result["score"] is not None and run.meets_target(result["score"], target):
                result["steps"] = step
    if condition in ("mediocre", "partial"):
        recording_index = get_recording_index(task_name, seed)
        _, teacher_score = record_teacher(directory, task_name, condition, recording_index)
        result["above"] = not run.meets_target(teacher_score, result["score"])
    return result


def _run_cached_trial(directory, *arguments):
    path = directory / f"{hashlib.sha256(json.dumps(arguments).encode()).hexdigest()[:20]}.run"
    if not path.exists():
        path.write_text(json.dumps(run_trial(directory, *arguments)))
    return json.loads(path.read_text())


def run_trials(directory, task_name, condition, settings, seeds, workers=-1):
    directory.mkdir(parents=True, exist_ok=True)
    delay_trial = joblib.delayed(_run_cached_trial)
    return joblib.Parallel(workers)(
        delay_trial(directory, task_name, condition, settings, seed) for seed in seeds
    )


def get_steps_to_target(results):
    """A run that never reaches its target counts as infinity, so that it ranks last."""
    return np.array([result["steps"] or np.inf for result in results])
