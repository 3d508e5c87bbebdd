"""The short form, in `make bench`: two cheap tasks, and the claims that 20 seeds can show."""

import tempfile
from pathlib import Path

from learning import table
from report import Target

TEACHERS = [*table.GOOD_TEACHERS, "misleading"]
CELLS = [table.BASELINE, *(("trust", teacher) for teacher in TEACHERS)]


def benchmark_learning(report):
    with tempfile.TemporaryDirectory() as directory:
        for task_name in ("foraging", "CartPole-v1"):
            results = table.run_cells(Path(directory), task_name, CELLS, seed_count=20)
            baseline_steps = table.bootstrap_medians(task_name, results[table.BASELINE])[0]
            for teacher in TEACHERS:
                cell, label = ("trust", teacher), f"`trust`, {teacher} teacher, {task_name}, `dqn`"
                steps = table.bootstrap_medians(task_name, results[cell])[0]
                if teacher in table.GOOD_TEACHERS:
                    report.add_speedup(label, steps, baseline_steps, 5, "steps")
                    continue
                cost = table.bootstrap_ratio(task_name, results, cell, table.BASELINE)
                report.add_row(
                    label,
                    f"{steps:,.0f} steps",
                    f"{baseline_steps:,.0f} steps",
                    table.format_interval(cost),
                    Target("not measurably over 1.3x", table.get_interval(cost).low <= 1.3),
                )
