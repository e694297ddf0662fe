"""Rewrites that make a program faster. Each is a pure function, and none changes a value."""

from jaxblock.backends import choice
from jaxblock.model.passes.chains import chain_layers
from jaxblock.model.passes.dilations import merge_dilations
from jaxblock.model.passes.epilogues import fuse_tables
from jaxblock.model.passes.joins import merge_joins
from jaxblock.model.passes.pads import fold_pads
from jaxblock.model.passes.picks import merge_picks
from jaxblock.model.passes.reshapes import merge_reshapes
from jaxblock.model.passes.residuals import fuse_sums
from jaxblock.model.passes.signs import make_signed
from jaxblock.model.passes.stencils import fuse_stencils
from jaxblock.model.passes.strides import hoist_strides
from jaxblock.model.passes.sums import cheapen_sums
from jaxblock.model.passes.tables import merge_tables
from jaxblock.model.passes.transposes import cancel_transposes
from jaxblock.model.program import Program

# Each runs once, and prepares the ground for those after it.
PASSES = (
    merge_picks,
    cancel_transposes,
    merge_dilations,
    merge_reshapes,
    make_signed,
    merge_tables,
    fuse_tables,
    cheapen_sums,
    fuse_sums,
    merge_joins,
    fold_pads,
    hoist_strides,
)


def optimize(program: Program) -> Program:
    """The program's parameters must be concrete."""
    program = program.rewritten(program.calls)
    for rewrite in PASSES:
        program = rewrite(program)
    return program


def fuse_layers(program: Program, runs: int) -> Program:
    """Whether one kernel beats several depends on the device and the batch, so each call asks."""
    asked = choice.request(program)
    if not asked.fuses:
        return program
    return chain_layers(fuse_stencils(program, runs, asked), runs, asked)
