"""`make learning`: the whole benchmark, which takes hours. Finished runs are cached."""

import argparse
from pathlib import Path

from learning import table, tasks, tuning

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tasks", nargs="*", default=list(tasks.TASKS))
parser.add_argument(
    "--output-directory",
    type=Path,
    default=Path("watchlearn-runs/learning"),
    help="the cache; empty it after changing an agent",
)
parser.add_argument("--tune", nargs="+", choices=list(tuning.CANDIDATES))
parser.add_argument("--other-seeds", type=int, default=10, help="for the cells that no claim needs")
parser.add_argument("--max-seeds", type=int, default=100, help="for a quicker, rougher table")
parser.add_argument("--workers", type=int, default=-1)
arguments = parser.parse_args()
if arguments.tune:
    tuning.evaluate_candidates(arguments.output_directory, arguments.tune)
else:
    table.print_tables(
        {
            name: table.run_cells(
                arguments.output_directory,
                name,
                table.REQUIRED_CELLS,
                min(tasks.TASKS[name].seed_count, arguments.max_seeds),
                arguments.workers,
            )
            | table.run_cells(
                arguments.output_directory,
                name,
                table.OPTIONAL_CELLS * bool(arguments.other_seeds),
                arguments.other_seeds,
                arguments.workers,
            )
            for name in arguments.tasks
        }
    )
