"""What a job does with the files that it reads."""

from pathlib import Path

import numpy as np
import pytest

import watchlearn


def write_log(path, **columns):
    rows = np.column_stack(list(columns.values()))
    np.savetxt(path, rows, "%.17g", ",", header=",".join(columns), comments="")
    return {"kind": "dataset", "path": path}


def clone(*teachers):
    return watchlearn.run({"steps": 300, "teachers": list(teachers)}, workers=1)


CUES = np.random.default_rng(0).integers(2, size=200)
EPISODES = np.arange(200) // 10


def test_teachers_with_the_same_columns_in_another_order_are_refused_until_it_is_given():
    first = write_log("a.csv", episode=EPISODES, obs_x=CUES, obs_y=1 - CUES, action=CUES)
    second = write_log("b.csv", episode=EPISODES, obs_y=1 - CUES, obs_x=CUES, action=CUES)
    with pytest.raises(watchlearn.InvalidInput, match="same order with `columns`"):
        clone(first, second)
    result = clone(first, second | {"columns": {"observation": ["obs_x", "obs_y"]}})
    assert result.agents["bc"].runs[0].scores[-1] == 1


def test_column_order_is_compared_between_files_with_one_name():
    Path("monday").mkdir()
    first = write_log("monday/log.csv", episode=EPISODES, obs_x=CUES, obs_y=1 - CUES, action=CUES)
    second = write_log("log.csv", episode=EPISODES, obs_y=1 - CUES, obs_x=CUES, action=CUES)
    with pytest.raises(watchlearn.InvalidInput, match="same order with `columns`"):
        clone(first, second)


def test_result_tables_show_the_mapping_and_the_unused_columns():
    teacher = write_log("log.csv", episode=EPISODES, obs_x=CUES, action=CUES, voltage=CUES + 11)
    table = clone(teacher).tables()[-1]
    assert table.header == ["Dataset", "Mapping"]
    assert {Path(name).name for name, _ in table.rows} == {"log.csv"}
    lines = [line for _, line in table.rows]
    (observation_line,) = (line for line in lines if "obs_x" in line)
    assert "voltage" not in observation_line
    assert any("voltage" in line for line in lines)


def test_float64_is_inferred_where_float32_would_merge_values():
    teacher = write_log("log.csv", episode=EPISODES, obs=5_400_000 + 0.1 * CUES, action=CUES)
    result = clone(teacher)
    assert result.spec.spaces.observation_dtype == np.float64
    assert result.agents["bc"].runs[0].scores[-1] == 1
