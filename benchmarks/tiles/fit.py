"""python -m benchmarks.tiles.fit [TIMES.jsonl]: fits the cost models, and judges their choices.

It needs no GPU. It prints the values for pallas_kernels/gpu/hopper/rates.py, and then the time of
the model's choice over the best that was timed, on the fitted cases and on those held out.
"""

import argparse
import collections
import json
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from benchmarks.layers import Layer
from benchmarks.tiles import cases, choices
from benchmarks.tiles.cases import Case
from pallas_kernels.gpu import forms
from pallas_kernels.gpu.hopper import chain_tiles, conv_stencil_tiles, sliding_tiles, tiles
from pallas_kernels.gpu.hopper.rates import FusedRates, Rates, ResidentRates

TIMES = Path(__file__).with_name("times.jsonl")
_CYCLES_PER_NS = 1.755
_BLUR = 0.03  # Choices whose modelled times differ by this share are about as likely.
_MODELLED = ("matmul", "conv", "chain", "conv_depthwise", "conv_max_pool")
_SLIDING = ("sliding_conv", "sliding_conv_max_pool")
_STENCILS = ("depthwise", "max_pool")


class Timed(NamedTuple):
    """One choice for a case, or its layers one by one.

    Attributes:
        model: Gives the modelled cycles of its main kernel, from the three kinds of rates.
        cycles: That kernel's measured cycles.
        around: The modelled cycles of its other kernels, which are not fitted.
        total: The measured cycles of all of Pallas's kernels. A model prepares what XLA's do.
        slides: Whether its main kernel is the sliding one.
    """

    model: Callable[..., float]
    cycles: float
    around: float
    total: float
    slides: bool = False


def read(path: Path) -> Iterator[tuple[Case, list[Timed], Timed | None]]:
    """Each case with its choices, and with its layers apart if they are fused."""
    for line in path.read_text().splitlines():
        row = json.loads(line)
        layer, adds, shortcut, following, window, pools = row["case"]
        case = Case(Layer(*layer), adds, shortcut, following, tuple(window), pools)
        known = {tuple(choice.settings.items()): choice for choice in choices.ranked(case)}
        found, apart = [], None
        for settings, kernels in row["times"]:
            if settings is None:
                apart = _apart(case, kernels)
            elif choice := known.get(tuple(settings.items())):
                main = _cycles(kernels, lambda kind: kind in _MODELLED + _SLIDING)
                cycles = main, _around(case, choice), _all(kernels)
                found.append(Timed(_model(case, choice), *cycles, choice.form.slides))
            else:
                warnings.warn(f"{case} has a time for {settings}, which is no choice", stacklevel=1)
        if found:
            yield case, found, apart


def _model(case: Case, choice: forms.Choice) -> Callable[..., float]:
    if case.kernel == "chain":
        chain = choices.chain_of(case)
        return lambda *rates: chain_tiles.cycles(choice.tiles, chain, rates[2])
    gemm = forms.problem(choices.gemm_of(case.layer, case.adds), choice.form)
    if choice.form.slides:
        sliding = sliding_tiles.Sizes(gemm, choices.pair_of(case).window if case.window else ())
        return lambda *rates: sliding_tiles.cycles(choice.tiles, sliding, rates[2])
    if case.kernel == "conv_stencil":
        sizes = choices.pair_of(case).sizes(choice.form)
        return lambda *rates: conv_stencil_tiles.cycles(choice.tiles, sizes, *rates[:2])
    return lambda *rates: tiles.cycles(choice.tiles, gemm, rates[0])


def _apart(case: Case, kernels: Any) -> Timed:
    """Its main kernel is its stencil, if it has one."""
    stencil = _cycles(kernels, lambda kind: kind in _STENCILS)
    if case.kernel == "chain":
        around = chain_tiles.cycles_apart(choices.chain_of(case), choices.CORES)
        return Timed(lambda *_: 0, 0, around, _all(kernels))
    pair = choices.pair_of(case)
    around = conv_stencil_tiles.conv_cycles(pair, choices.CORES)

    def model(*rates: Any) -> float:
        return conv_stencil_tiles.stencil_cycles(pair, choices.CORES, rates[1])

    return Timed(model, stencil, around, _all(kernels))


def _around(case: Case, choice: forms.Choice) -> float:
    layer = choices.gemm_of(case.layer, case.adds)
    return forms.cycles_around(layer, choice.form, tiles.Card(choices.CORES))


def _cycles(kernels: Any, counts: Callable[[str], bool]) -> float:
    return _CYCLES_PER_NS * sum(ns for kind, ns in kernels if counts(kind))


def _all(kernels: Any) -> float:
    """Those of XLA's kernels that are long work on the image."""
    return _CYCLES_PER_NS * sum(ns for kind, ns in kernels if kind != "xla" or ns > 2500)


def errors(groups: Sequence[list[Timed]], *rates: Any) -> np.ndarray:
    """Errors within a case, and among its best choices, count most: they decide what is chosen.

    One more term is the time that the choice loses, blurred so that it has a slope.
    """
    found: list[Any] = []
    for group in groups:
        measured = np.log([each.cycles for each in group])
        modelled = np.array([each.model(*rates) for each in group])
        error = np.log(modelled) - measured
        weight = np.exp(2 * (measured.min() - measured))
        common = np.average(error, weights=weight)
        costs = np.log(modelled + [each.around for each in group])
        totals = np.log([each.total for each in group])
        lost = np.average(totals - totals.min(), weights=np.exp((costs.min() - costs) / _BLUR))
        found += [2 * weight * (error - common), [2 * common, 2 * np.sqrt(lost + 1e-4)]]
    return np.concatenate(found)


def fitted(start: Any, error: Callable[[Any], np.ndarray]) -> Any:
    """Rates stay positive, and one that the times say little about stays near its start."""

    def scaled(logs: np.ndarray) -> Any:
        return type(start)(*(np.exp(logs) * start).tolist())

    def penalized(logs: np.ndarray) -> np.ndarray:
        return np.concatenate([error(scaled(logs)), 0.03 * logs])

    found = optimize.least_squares(penalized, np.zeros(len(start)), loss="soft_l1", f_scale=0.1)
    return type(start)(*(float(f"{value:.3g}") for value in scaled(found.x)))


def losses(data: Any, *rates: Any) -> dict[str, dict[Case, float]]:
    """For each kernel, each case's time as the model would run it over its best time."""
    found: dict[str, dict[Case, float]] = collections.defaultdict(dict)
    for case, timed, apart in data:
        options = [*timed, apart] if apart else timed
        costs = [each.model(*rates) + each.around for each in options]
        chosen = options[np.argmin(costs)]
        found[case.kernel][case] = chosen.total / min(each.total for each in options)
    return found


def main(path: Path) -> None:
    data, held_out = list(read(path)), set(cases.held_out())
    used = [row for row in data if row[0] not in held_out]
    copied = [(case, [each for each in timed if not each.slides]) for case, timed, _ in used]
    single = [timed for case, timed in copied if timed and case.kernel == "gemm"]
    fused = [timed for case, timed in copied if timed and case.kernel == "conv_stencil"]
    fused += [[apart] for _, _, apart in used if apart and apart.cycles]
    mixed = [timed for _, timed, _ in used if any(each.slides for each in timed)]
    mixed += [timed for case, timed, _ in used if case.kernel == "chain"]
    rates = fitted(Rates(), lambda own: errors(single, own))
    fused_rates = fitted(FusedRates(), lambda own: errors(fused, rates, own))
    resident_rates = fitted(ResidentRates(), lambda own: errors(mixed, rates, fused_rates, own))
    print(f"RATES = {rates}\nFUSED_RATES = {fused_rates}\nRESIDENT_RATES = {resident_rates}")
    for name, rows in ("fitted", used), ("held out", [row for row in data if row[0] in held_out]):
        for kernel, each in losses(rows, rates, fused_rates, resident_rates).items():
            mean = statistics.geometric_mean(each.values())
            worst = max(each, key=each.__getitem__)
            summary = f"{len(each):3} cases: {mean:.3f}, at worst {each[worst]:.2f} on {worst}"
            print(f"{name:9}{kernel:13}{summary}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", nargs="?", type=Path, default=TIMES)
    main(parser.parse_args().times)
