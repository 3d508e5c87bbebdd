"""`make learning-logs`: `trust` from one unlabelled log, against cloning that log or its best part.

Scores are normalised from random play (0) to the best operator (1). Each seed has its own log.
`trust` runs with step control's `max_return_drop`, and its deployed policy is evaluated whenever it
changes.
"""

import argparse
import json
import tempfile
from pathlib import Path

import joblib
import numpy as np
import scipy

import watchlearn
from learning import operators, table, tasks
from learning.training_run import TrainingRun

TARGET, FLOOR = 0.9, 0.8
EARLY_EPISODES = 20  # Executed episodes are averaged after these.
STEP_CONTROL_SETTINGS = {"algorithm": "trust", "max_return_drop": 0.1}


def normalize_returns(env_id, returns):
    low, high = operators.measure_reference_returns(env_id)
    return (np.array(returns) - low) / (high - low)


def score_offline_clone(env_id, path, seed):
    """`bc` with no environment, which is tuned for cloning alone."""
    output = {"out": path.parent, "workers": 1}
    spec = {"env": env_id, "steps": 1, "teachers": [path]}
    spaces = TrainingRun(spec, {"algorithm": "bc"}, seed).spaces
    result = watchlearn.run({"teachers": [path], "seeds": [seed], "spaces": spaces}, **output)
    episode_count = operators.LOG_TASKS[env_id].evaluation_episodes
    spec = {"kind": "evaluate", "agent": result.saved("bc", seed), "env": env_id}
    score = watchlearn.run(spec | {"episodes": episode_count}, **output).score.value
    return float(normalize_returns(env_id, score))


def run_trust(env_id, path, seed, episode_count):
    task = operators.LOG_TASKS[env_id]
    spec = {"env": env_id, "steps": 10**6, "teachers": [path]}
    run, checksum = TrainingRun(spec, STEP_CONTROL_SETTINGS, seed), None
    result = {"executed": [], "steps": [], "deployed": [], "upper_bounds": []}
    for episode in range(episode_count + 1):
        if checksum != (checksum := run.get_policy_checksum()):
            returns = list(run.evaluate_episodes(episode, task.evaluation_episodes))
            scores = normalize_returns(env_id, returns)
        result["deployed"].append(scores.mean())
        result["upper_bounds"].append(scores.mean() + 2 * scipy.stats.sem(scores))
        result["steps"].append(run.step_count)
        if episode < episode_count:
            result["executed"].append(float(normalize_returns(env_id, run.run_episode())))
    return result, run.get_findings()


def run_seed(output_directory, env_id, seed, episode_count, with_baselines):
    cache = output_directory / f"{env_id} {seed} {episode_count} {with_baselines}.json"
    if cache.exists():
        return json.loads(cache.read_text())
    policies = operators.LOG_TASKS[env_id].create_operators()
    with tempfile.TemporaryDirectory() as directory:
        path, best_path = Path(directory) / "log.npz", Path(directory) / "best.npz"
        authors = np.array(operators.write_log(path, env_id, policies, seed))
        result, findings = run_trust(env_id, path, seed, episode_count)
        groups = [authors[list(map(int, g.episodes))] for g in findings.groups if g.episodes]
        result["purity"] = sum(np.bincount(group).max() for group in groups) / len(authors)
        result["findings"] = findings.model_dump(exclude={"groups": {"__all__": {"episodes"}}})
        if with_baselines:
            operators.write_log(best_path, env_id, policies[:1], seed)
            result["pooled"] = score_offline_clone(env_id, path, seed)
            result["oracle"] = score_offline_clone(env_id, best_path, seed)
    cache.write_text(json.dumps(result))
    return result


def format_mean(values):
    if len(values) < 2:
        return f"{values[0]:.2f}" if values else "-"
    radius = scipy.stats.t.ppf(0.975, len(values) - 1) * scipy.stats.sem(values)
    return f"{np.mean(values):.2f} ± {radius:.2f}"


def print_task_row(env_id, results):
    limit = operators.LOG_TASKS[env_id].episode_limit
    arrivals = [np.argmax([*np.greater_equal(r["deployed"], TARGET), True]) for r in results]
    pairs = list(zip(results, arrivals, strict=True))
    table.print_row(
        env_id,
        f"{sum(arrival <= limit for arrival in arrivals)} of {len(results)}",
        table.format_steps(np.median([[*r["steps"], np.inf][arrival] for r, arrival in pairs])),
        format_mean([result["deployed"][limit] for result in results]),
        *(format_mean([r[name] for r in results if name in r]) for name in ("pooled", "oracle")),
        format_mean([np.mean(result["executed"][EARLY_EPISODES:]) for result in results]),
        str(sum(min(r["upper_bounds"][arrival:], default=1) < FLOOR for r, arrival in pairs)),
        f"{np.mean([result['purity'] for result in results]):.2f}",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(operators.LOG_TASKS))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--tuning", action="store_true", help="use seeds that are not reported")
    parser.add_argument("--no-baselines", action="store_true")
    parser.add_argument("--later-episodes", type=int, default=20, help="after the task's limit")
    parser.add_argument("--workers", type=int, default=-1)
    parser.add_argument(
        "--output-directory",
        type=Path,
        default=Path("watchlearn-runs/learning"),
        help="the cache; empty it after changing an agent",
    )
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    first_seed = tasks.FIRST_TUNING_SEED * arguments.tuning
    header = ["Task", "Seeds at 0.9", "Steps to 0.9", "Deployed", "Pooled bc", "Oracle bc"]
    header += ["Executed", "Relapses", "Purity"]
    table.print_row(*header)
    table.print_row(*["---"] * len(header))
    for env_id in arguments.tasks:
        episode_count = operators.LOG_TASKS[env_id].episode_limit + arguments.later_episodes
        results = joblib.Parallel(arguments.workers)(
            joblib.delayed(run_seed)(
                arguments.output_directory, env_id, seed, episode_count, not arguments.no_baselines
            )
            for seed in range(first_seed, first_seed + arguments.seeds)
        )
        print_task_row(env_id, results)
