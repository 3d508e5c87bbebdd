"""The short form of `make faults`."""

import faults


def test_nothing_is_lost_through_one_fault_of_each_kind(tmp_path):
    specs = [faults.SPECS[0] | {"steps": 120_000, "seeds": 1}]
    jobs, pauses = faults.run_with_faults(tmp_path, faults.FAULT_KINDS, specs=specs)
    assert jobs >= 3
    assert len(pauses) == 7
