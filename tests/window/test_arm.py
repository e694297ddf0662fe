"""Every recorded case of arm_compute::Window, and the two traps that we do not copy."""

import pytest

from jaxblock import Window
from tests import peers

CASES = peers.load("acl_window")


def axis(dim):
    return -1 - dim


def triples(window):
    return [list(dimension) for dimension in window.to_arm()]


def run(case):
    """What we compute for a case, in the form in which Arm's answer is recorded."""
    w = Window.from_arm(case["window"])
    at = axis(case.get("dim", 0))
    shape = case.get("shape", [])[::-1]
    match case["op"]:
        case "set":
            w = w.set(at, case["value"])
        case "use_tensor_dimensions":
            w = w.use_tensor_dimensions(shape, axis(case["first"]))
        case "broadcast_if_dimension_le_one":
            w = w.broadcast_if_dimension_le_one(shape)
        case "shift":
            w = w.shift(at, case["by"])
        case "adjust":
            w = w.adjust(at, case["by"], case["at_start"])
        case "shift_dimensions":
            w = w.shift_dimensions(case["by"])
        case "set_dimension_step":
            w = w.set_dimension_step(at, case["step"])
        case "scale":
            w = w.scale(at, case["factor"])
        case "validate":
            w = w.validate()
        case "split_window":
            w = w.split_window(at, case["part"], case["total"])
        case "collapse":
            w = w.collapse(Window.from_arm(case["full"]), axis(case["first"]), axis(case["last"]))
        case "collapse_if_possible":
            full = Window.from_arm(case["full"])
            w, collapsed = w.collapse_if_possible(full, axis(case["first"]), axis(case["last"]))
            return {"result": triples(w), "collapsed": collapsed}
        case "slices":
            return {"result": [triples(part) for part in w.slice_windows(case["rank"])]}
        case "iterate":
            return {"result": [list(index[::-1]) for index in w]}
        case "counts":
            counts = {
                "num_iterations": [w.num_iterations(axis(dim)) for dim in range(6)],
                "num_iterations_total": w.num_iterations_total(),
            }
            if "shape" in case:  # Arm drops the outer 1s.
                assert set(w.shape[: -len(shape)]) <= {1}
                counts["shape"] = list(w.shape[::-1][: len(shape)])
            return counts
        case other:
            raise AssertionError(other)
    return {"result": triples(w)}


# Arm collapses these although the window does not span its `first` dimension, so that the result
# visits other elements than the window did. We leave them as they are.
UNCHECKED_COLLAPSES = (360, 373, 374, 384, 402, 409, 421)


@pytest.mark.parametrize("op", sorted({case["op"] for case in CASES}))
def test_as_arm_does(op):
    for number, case in enumerate(CASES):
        if case["op"] != op or number in UNCHECKED_COLLAPSES:
            continue
        if case.get("error"):
            with pytest.raises(ValueError):
                run(case)
        else:
            ours = run(case)
            assert ours == {field: case[field] for field in ours}, case


@pytest.mark.parametrize("number", UNCHECKED_COLLAPSES)
def test_we_refuse_a_collapse_that_would_visit_other_elements(number):
    case = CASES[number]
    assert case["collapsed"]
    assert case["window"][case["first"]] != case["full"][case["first"]]
    assert run(case) == {"result": case["window"], "collapsed": False}
    with pytest.raises(ValueError, match=f"axis {axis(case['first'])} must start at 0 and span"):
        run(case | {"op": "collapse"})


def test_we_keep_the_ragged_tail_that_arms_split_loses():
    # Arm's parts are (0, 4) and (4, 8).
    assert Window([(0, 10, 4)]).split(Window.X, 2) == (Window([(0, 8, 4)]), Window([(8, 10, 4)]))
