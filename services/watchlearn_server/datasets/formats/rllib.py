"""RLlib's JSON output: a SampleBatch on each line, whose `eps_id` gives each step's episode."""

import re
from collections.abc import Iterator
from typing import Any

from watchlearn.models.datasets import Layout
from watchlearn_server.datasets.columns import map_columns
from watchlearn_server.datasets.formats import json_lines
from watchlearn_server.datasets.formats.source import SourceFile
from watchlearn_server.datasets.table import Table, create_file_error

# RLlib writes the type first. A compressed column is base64 that starts with LZ4's signature.
_SIGNATURE = re.compile(rb'"type":\s*"(Sample|MultiAgent)Batch"|"obs":\s*"BCJNG')


def matches_file(file: SourceFile) -> bool:
    return json_lines.matches_file(file) and bool(_SIGNATURE.search(file.content[:4096]))


def open_table(file: SourceFile, layout: Layout) -> Table:
    records = json_lines.Records(_iterate_batches(file))
    roles = map_columns(records.get_columns(), layout).roles
    for index in roles["observation"] + roles["action"]:
        for line, value in zip(records.line_numbers, records.get_values(index), strict=True):
            if isinstance(value, str):
                raise create_file_error(
                    f"line {line:,}: {records.get_columns()[index].name} is compressed, which in "
                    "RLlib means pickled, and a pickle could run any code; write the batches "
                    "with output_compress_columns=[]"
                )
    return json_lines.create_sequence_table("RLlib JSON", records, layout)


def _iterate_batches(file: SourceFile) -> Iterator[tuple[int, dict[str, Any]]]:
    policy_ids: set[str] = set()
    for line, fields in json_lines.iterate_objects(file):
        batches = fields.get("policy_batches", {"default_policy": fields})
        if not (isinstance(batches, dict) and all(isinstance(b, dict) for b in batches.values())):
            raise create_file_error(f"line {line:,}: policy_batches should map ids to batches")
        policy_ids |= batches.keys()
        if len(policy_ids) > 1:
            raise create_file_error(
                f"it holds batches of the policies {', '.join(sorted(policy_ids))}; "
                "write one policy's batches to each file"
            )
        for batch in batches.values():
            yield line, {key: value for key, value in batch.items() if key != "type"}
