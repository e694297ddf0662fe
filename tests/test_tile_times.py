"""The timings to which Hopper's cost model is fitted must name tiles that it still offers."""

import json

import pytest

from benchmarks.tiles import fit

ROWS = fit.TIMES.read_text().splitlines()


def test_the_fit_uses_every_timing(tmp_path):
    rows, path = ROWS[::20], tmp_path / "times.jsonl"
    path.write_text("\n".join(rows))
    used = [len(timed) + bool(apart) for _, timed, apart in fit.read(path)]
    assert used == [len(json.loads(row)["times"]) for row in rows]


def test_a_timing_that_names_no_choice_is_warned_of(tmp_path):
    row, path = json.loads(ROWS[0]), tmp_path / "times.jsonl"
    row["times"][-1][0]["n"] = 77
    path.write_text(json.dumps(row))
    with pytest.warns(UserWarning, match="'n': 77.*is no choice"):
        list(fit.read(path))
