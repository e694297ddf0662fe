"""A model: a pytree, and a pure function of its inputs."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
import operator
import pickle
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
from jax import lax
from jax.typing import ArrayLike

from jaxblock._fingerprint import fingerprint
from jaxblock.backends.weights import PackedWeights
from jaxblock.graph import Graph
from jaxblock.model import batching, outline, running, states
from jaxblock.model.layers import Layer, Tensor, traced
from jaxblock.model.program import Program, Value
from jaxblock.model.states import State
from jaxblock.ops import operands


class Origin(NamedTuple):
    """What a model keeps of the function that it was made from.

    Attributes:
        arguments: How the function's arguments hold the model's inputs.
        results: How its result holds the outputs.
        recipe: The options that it was quantized with.
    """

    arguments: Any
    results: Any
    recipe: Any

    def leaves(self, arguments: tuple[Any, ...]) -> list[Any]:
        """The inputs in a call's arguments. Like the function, it takes float64 for float32."""
        if (found := jax.tree.structure(arguments)) != self.arguments:
            wanted, given = (t.unflatten([...] * t.num_leaves) for t in (self.arguments, found))
            shown = f"the model takes the arguments {wanted}, but got {given}"
            raise TypeError(shown.replace("Ellipsis", "array"))
        arrays = map(operands.array, jax.tree.leaves(arguments))
        return [x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False) for x in arrays]


class Description(NamedTuple):
    """What a model shows. `samples_are_independent` is `batching`'s verdict on its program."""

    runtime: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    layers: tuple[Layer, ...]
    samples_are_independent: bool
    state: tuple[Tensor, ...]
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    origin: Origin | None = None


class Programs(NamedTuple):
    """A program with a step for each layer, and the one that the passes made of it.

    Their last inputs and outputs are the state, whose first values in one run are `initial`.
    """

    plain: Program
    fused: Program
    initial: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class _Structure:
    """All of a model but its arrays. JAX hashes it on every call, so a digest stands for it.

    The two programs share most of their arrays. `slots` says which of the model's leaves each leaf
    of `tree` is. A structure that `jax.export` has read back has only its digest.
    """

    digest: str
    description: Any = dataclasses.field(default=None, compare=False, repr=False)
    tree: Any = dataclasses.field(default=None, compare=False, repr=False)
    slots: tuple[int, ...] = dataclasses.field(default=(), compare=False, repr=False)
    outline: Any = dataclasses.field(default=None, compare=False, repr=False)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A quantized network. Its leaves are the packed weights and the other parameters.

    Attributes:
        runtime: The runtime whose integers it gives.
        inputs: The tensors that a call takes, in order.
        outputs: The tensors that a call returns.
        layers: The operators, in file order.
        input_names: What the file's signature calls the inputs, or else the tensors' names.
        output_names: Likewise.
    """

    _leaves: tuple[Any, ...]
    _structure: _Structure

    @property
    def runtime(self) -> str:
        return self._description.runtime

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self._description.inputs

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self._description.outputs

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self._description.layers

    @property
    def input_names(self) -> tuple[str, ...]:
        return self._description.input_names

    @property
    def output_names(self) -> tuple[str, ...]:
        return self._description.output_names

    def __call__(self, *inputs: Any, **named: ArrayLike) -> Any:
        """The output, or a tuple if there are several, or what a quantized function returns.

        The first axis of each input is a batch of any size. A result is what the runtime gives for
        each sample, from the initial state, joined along the first axis. Inputs may go by their
        `input_names`.
        """
        return self._returned(evaluate(self, self._given(inputs, named), self.outputs))

    def initial_state(self, batch: int = 1) -> State:
        """The state of this many streams before their first frame: an array for each variable."""
        if operator.index(batch) < 0:
            raise ValueError(f"batch must not be negative, but is {batch}")
        count_runs(self, states.specs(self.inputs, self.inputs[0], batch))
        wanted = states.specs(self._description.state, self.inputs[0], batch)
        return states.repeated(self._programs.initial, wanted)

    def step(self, state: State, /, *inputs: Any, **named: ArrayLike) -> tuple[Any, State]:
        """The outputs for one frame of each stream, and the state after it. It suits `lax.scan`."""
        results, state = advance(self, state, self._given(inputs, named), self.outputs)
        return self._returned(results), state

    def trace(self, *inputs: Any, stream: bool = False) -> tuple[Any, ...]:
        """The output of every layer, in file order: an array, a tuple of several, or None.

        With `stream`, the samples are the frames of one stream. No layers are fused, so this is
        slower than a call.
        """
        wanted = tuple(traced(self.layers).values())
        arrays = iter(evaluate(self, self._given(inputs, {}), wanted, stream=stream, fused=False))
        each = (tuple(next(arrays) for _ in layer.outputs) for layer in self.layers)
        return tuple(ys[0] if len(ys) == 1 else ys or None for ys in each)

    def __repr__(self) -> str:
        lines = [f"Model of {len(self.layers)} layers, runtime {self.runtime!r}"]
        for role, tensors, names in (
            ("input ", self.inputs, self.input_names),
            ("output", self.outputs, self.output_names),
        ):
            pairs = zip(tensors, names, strict=True)
            lines += [f"  {role} {t}" + f", named {name!r}" * (name != t.name) for t, name in pairs]
        lines += [f"  float  layer {i}, {x.note}" for i, x in enumerate(self.layers) if x.note]
        if state := self._description.state:
            size = sum(math.prod(x.shape) * x.dtype.itemsize for x in state)
            lines.append(f"  state  {len(state)} variable(s), {size:,} bytes")
        return "\n".join(lines)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle inside the pickle, so that the version is checked before any class is looked up.
        return _unpickle, (fingerprint(), pickle.dumps((self._leaves, self._structure)))

    def _given(self, inputs: tuple[Any, ...], named: Mapping[str, Any]) -> Sequence[Any]:
        """A call's arguments as an array for each input."""
        rest = self.input_names[len(inputs) :] if named else ()
        if sorted(rest) != sorted(named):
            raise TypeError(
                f"the model's inputs are {list(self.input_names)}, but it got {len(inputs)} by "
                f"position and {list(named)} by name"
            )
        inputs += tuple(named[name] for name in rest)
        return origin.leaves(inputs) if (origin := self._description.origin) else inputs

    def _returned(self, results: tuple[jax.Array, ...]) -> Any:
        if origin := self._description.origin:
            return origin.results.unflatten(results)
        return results[0] if len(results) == 1 else results

    @property
    def _description(self) -> Description:
        if self._structure.description is None:
            raise ValueError("an exported function cannot return a model; load its .tflite file")
        return self._structure.description

    @functools.cached_property
    def _programs(self) -> Programs:
        return self._structure.tree.unflatten(self._leaves[i] for i in self._structure.slots)

    @functools.cached_property
    def _sample(self) -> list[Any]:
        """One of its arrays, which shows where they all are."""
        return jax.tree.leaves(self._leaves[:1])[:1]

    @functools.cached_property
    def _ready(self) -> running.Ready:
        return running.Ready()


def assemble(description: Description, programs: Programs, graph: Graph) -> Model:
    """A model on the default device, which holds each of the programs' arrays once."""
    arrays, tree = jax.tree.flatten(programs, lambda node: isinstance(node, PackedWeights))
    distinct = {id(array): array for array in arrays}
    places = {key: place for place, key in enumerate(distinct)}
    slots = tuple(places[id(array)] for array in arrays)
    layers = [vars(layer) for layer in description.layers]
    bare = outline.outline(graph, programs.plain)
    text = repr((description, layers, tree, slots, outline.digest(bare)))
    digest = hashlib.sha256(text.encode()).hexdigest()
    leaves = jax.device_put(tuple(distinct.values()))
    return Model(leaves, _Structure(digest, description, tree, slots, bare))


def count_runs(model: Model, inputs: Sequence[Any]) -> int:
    """How many runs of the model's graph the inputs take. Refuses inputs that do not fit."""
    return batching.count_runs(model.inputs, inputs, model._description.samples_are_independent)


def evaluate(
    model: Model,
    inputs: Sequence[ArrayLike],
    wanted: tuple[Tensor, ...],
    *,
    stream: bool = False,
    fused: bool = True,
) -> tuple[jax.Array, ...]:
    """Any of the model's tensors, from its initial state. With `stream`, samples are its frames."""
    if stream and model._description.state:
        start = model.initial_state(batching.rows_per_run(model.inputs[0]))
        return follow(model, start, inputs, wanted, fused)[0]

    def program() -> Program:
        whole, values = _giving(model, wanted, fused)
        return whole.rewritten(whole.calls, values)

    return run_program(model, program, (wanted, fused), inputs)


def advance(
    model: Model,
    state: State,
    inputs: Sequence[ArrayLike],
    wanted: tuple[Tensor, ...],
    fused: bool = True,
) -> tuple[tuple[jax.Array, ...], State]:
    """Any of the model's tensors for one frame of each stream, and the next state."""

    def program() -> Program:
        whole, values = _giving(model, wanted, fused)
        return whole.rewritten(whole.calls, (*values, *whole.outputs[len(model.outputs) :]))

    states.check_is_sequence(state)
    arrays = tuple(map(operands.array, inputs))
    runs, name = count_runs(model, arrays), ("step", wanted, fused)
    batch = len(arrays[0])
    arrays += states.checked(
        state, states.specs(model._description.state, model.inputs[0], batch), batch
    )
    results = running.run(program, arrays, runs, model._sample, model._ready, name)
    return results[: len(wanted)], results[len(wanted) :]


def follow(
    model: Model,
    state: State,
    inputs: Sequence[ArrayLike],
    wanted: tuple[Tensor, ...],
    fused: bool = True,
) -> tuple[tuple[jax.Array, ...], State]:
    """The same for one stream, of which each run of the graph is a frame."""
    arrays = tuple(map(operands.array, inputs))
    runs = batching.count_runs(model.inputs, arrays, are_independent=False)
    pairs = zip(model.inputs, arrays, strict=True)
    frames = [x.reshape(runs, batching.rows_per_run(t), *x.shape[1:]) for t, x in pairs]
    return _scan(model, state, frames, wanted, fused)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _scan(model: Model, state: State, frames: Any, wanted: tuple[Tensor, ...], fused: bool) -> Any:
    def step(state: State, frame: Any) -> tuple[State, Any]:
        return advance(model, state, frame, wanted, fused)[::-1]

    state, results = lax.scan(step, state, frames)
    return tuple(lax.collapse(y, 0, 2) for y in results), state


def _giving(model: Model, wanted: tuple[Tensor, ...], fused: bool) -> tuple[Program, list[Value]]:
    """A program and its values for the tensors. The fused one has only the model's outputs."""
    if fused and all(y in model.outputs for y in wanted):
        program = model._programs.fused
        return program, [program.outputs[model.outputs.index(y)] for y in wanted]
    return model._programs.plain, list(map(value_of, wanted))


def run_program(
    model: Model, program: Callable[[], Program], name: Hashable, inputs: Sequence[ArrayLike]
) -> tuple[jax.Array, ...]:
    """Runs a program with the model's inputs, parameters and initial state.

    `name` tells it from the others.
    """

    def started() -> Program:
        return program().with_last_inputs(model._programs.initial)

    arrays = tuple(map(operands.array, inputs))
    runs = count_runs(model, arrays)
    return running.run(started, arrays, runs, model._sample, model._ready, name)


def value_of(tensor: Tensor) -> Value:
    """A tensor as the plain program knows it."""
    return Value(tensor.index, tensor.shape, tensor.dtype.name)


def refuse_pickle() -> NoReturn:
    raise pickle.UnpicklingError(
        "this Model was pickled by another version of jaxblock. A model is stored as its .tflite "
        "file: load that with jb.tflite.load"
    )


def _unpickle(version: str, content: bytes) -> Model:
    return Model(*pickle.loads(content)) if version == fingerprint() else refuse_pickle()


def _flatten(model: Model) -> tuple[Iterable[Any], _Structure]:
    return [(jax.tree_util.GetAttrKey("_leaves"), model._leaves)], model._structure


jax.tree_util.register_pytree_with_keys(
    Model, _flatten, lambda structure, children: Model(next(iter(children)), structure)
)
jax.export.register_pytree_node_serialization(
    Model,
    serialized_name="jaxblock.Model.2",
    serialize_auxdata=lambda structure: structure.digest.encode(),
    deserialize_auxdata=lambda digest: _Structure(bytes(digest).decode()),
)
