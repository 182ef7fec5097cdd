"""The operands, shapes and iteration over time that the LSTM, GRU and plain RNN share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

import numpy as np

from lstmconv.errors import require
from lstmconv.ir import Array, AxisMap, Dim, Node, Op, Shape, TensorType, Value, dims
from lstmconv.ops.activation import Activation

T = TypeVar("T")
U = TypeVar("U")
Gates: TypeAlias = tuple[T | None, ...]
"""Holds one entry for each of the op's gates, or no entries at all."""
Step: TypeAlias = Callable[[int, Sequence[Array]], Sequence[Array]]

PER_GATE = ("weights", "recurrent", "bias", "peephole", "norm", "aux_weights")


@dataclass(frozen=True)
class Operands(Generic[T]):
    """The inputs of a recurrent op by name, as values, types or arrays. `None` is absent.

    B is the batch, T the steps, I the input width, U the units, and O the output width, which
    is U without a projection.
    """

    x: T
    """[T, B, I], or [B, T, I] if not time major."""
    weights: Gates[T]
    """[U, I]"""
    recurrent: Gates[T]
    """[U, O], or [U] for a diagonal matrix."""
    bias: Gates[T] = ()
    """[U]"""
    peephole: Gates[T] = ()
    """[U]; the candidate has none."""
    norm: Gates[T] = ()
    """[U], the scale of layer normalization."""
    aux_weights: Gates[T] = ()
    """[U, A]"""
    aux: T | None = None
    """It is laid out like x, with a last axis of size A."""
    projection: T | None = None
    """[O, U]"""
    projection_bias: T | None = None
    """[O]"""
    reset_bias: T | None = None
    """[U], the part of a GRU's candidate bias that the reset gate multiplies."""
    h: T | None = None
    """[B, O]; zeros if absent."""
    c: T | None = None
    """[B, U]; zeros if absent."""
    lengths: T | None = None
    """[B] integers. Outputs past a row's length are zero, and its state stops there."""

    def __post_init__(self) -> None:
        for name in PER_GATE:
            gates = tuple(getattr(self, name)) or (None,) * len(self.weights)
            object.__setattr__(self, name, gates)

    def flat(self) -> list[T | None]:
        groups = vars(self).values()
        return [item for group in groups for item in (group if type(group) is tuple else [group])]

    @staticmethod
    def from_flat(items: Sequence[U | None], gates: int) -> Operands[U]:
        per_gate = (tuple(items[1 + k * gates :][:gates]) for k in range(len(PER_GATE)))
        arguments: list[Any] = [items[0], *per_gate, *items[1 + len(PER_GATE) * gates :]]
        return Operands(*arguments)

    def map(self, function: Callable[[T], U]) -> Operands[U]:
        items = [None if item is None else function(item) for item in self.flat()]
        return Operands.from_flat(items, len(self.weights))

    def has(self, name: str) -> bool:
        operand = getattr(self, name)
        return bool(present(operand)) if name in PER_GATE else operand is not None


def present(gates: Gates[T]) -> list[T]:
    return [item for item in gates if item is not None]


@dataclass(frozen=True)
class Extents:
    steps: Dim
    batch: Dim
    inputs: Dim
    units: Dim
    outputs: Dim


@dataclass(frozen=True, kw_only=True)
class Recurrent(Op):
    """One direction of one layer. It returns every step's output, then each final state."""

    reverse: bool = False
    """If set, it runs from the last step to the first. Outputs stay in the input's order."""
    time_major: bool = True
    gate_clip: float | None = None
    """ONNX's clip: it bounds the argument of each gate's activation."""
    single_step: bool = False
    """The source used its one-step operator, which writers use again where they have one."""
    partner: int | None = None
    """The two directions of one source operator share this number."""
    resets_if_empty: bool = field(default=False, compare=False)
    """After no steps its state is zero, as on onnxruntime. Otherwise it is the initial one."""

    needs_elements = True
    gates: ClassVar[tuple[str, ...]]
    states: ClassVar[tuple[str, ...]] = ("h",)
    optional: ClassVar[tuple[str, ...]]
    folds = False

    @property
    def time_axis(self) -> int:
        return 0 if self.time_major else 1

    @property
    def activations(self) -> tuple[Activation, ...]:
        raise NotImplementedError

    def on(self, operands: Operands[Value]) -> tuple[Value, ...]:
        require(len(operands.weights) == len(self.gates), f"{self.label} has gates {self.gates}")
        return self.apply(*operands.flat())

    def name(self, items: Sequence[T | None]) -> Operands[T]:
        return Operands.from_flat(items, len(self.gates))

    def extents(self, operands: Operands[Any]) -> Extents:
        """Return the layer's sizes. The operands may be values, types or arrays."""
        shape, units = operands.x.shape, present(operands.weights)[0].shape[0]
        outputs = units if operands.projection is None else operands.projection.shape[0]
        return Extents(shape[self.time_axis], shape[1 - self.time_axis], shape[2], units, outputs)

    def infer(self, *inputs: TensorType | None) -> tuple[TensorType, ...]:
        o = self.name(inputs)
        require(o.x is not None and o.x.rank == 3, f"the input must have rank 3, not be {o.x}")
        self._check_presence(o)
        for name, matrix in [("weights", present(o.weights)[0]), ("projection", o.projection)]:
            require(not matrix or matrix.rank == 2, f"the {name} must be a matrix, not {matrix}")
        n = self.extents(o)
        require(0 not in (n.steps, n.batch, n.inputs, n.units, n.outputs), "a size is 0")
        for name, type_, shape in self._expected_shapes(o, n):
            why = f"the {name} must have shape {list(shape)}, not {list(type_.shape)}"
            require(type_.rank == len(shape), why)
            for expected, found in zip(shape, type_.shape):
                dims.unify(expected, found, why)
        h, c = self.state_types(o)
        types = (h.with_shape((n.batch, n.outputs)), c.with_shape((n.batch, n.units)))
        return h.with_shape((*o.x.shape[:2], n.outputs)), *types[: len(self.states)]

    def axes_mapping(self, node: Node[Any]) -> list[AxisMap]:
        positions, batch = self.name(range(len(node.inputs))), 1 - self.time_axis
        axes = dict.fromkeys([positions.x, positions.aux], batch)
        axes |= dict.fromkeys([positions.h, positions.c, positions.lengths], 0)
        return [{axes[k]: batch} if k in axes else {} for k in range(len(node.inputs))]

    def output_axes_mapping(self, node: Node[Any]) -> list[AxisMap]:
        return [{0: 0, 1: 1, 2: 2}, *({0: 1 - self.time_axis} for _ in self.states)]

    def state_types(self, o: Operands[TensorType]) -> tuple[TensorType, TensorType]:
        """Check the element types, and return the types of h and c, whose shapes are ignored."""
        for name, type_, _ in self._expected_shapes(o, self.extents(o)):
            fits = type_.dtype.kind == "i" if name == "lengths" else type_.dtype == o.x.dtype
            require(fits and o.x.is_float, f"the {name} is {type_.dtype}; the input {o.x.dtype}")
        return o.x, o.x

    def _active_gates(self, o: Operands[TensorType]) -> list[bool]:
        return [True] * len(self.gates)

    def _check_presence(self, o: Operands[TensorType]) -> None:
        for name in (each.name for each in fields(o)[3:]):
            allowed = name in (*self.optional, *self.states, "bias", "lengths")
            require(allowed or not o.has(name), f"{self.label} takes no {name}")
        for name in PER_GATE:
            used = name in ("weights", "recurrent") or o.has(name)
            for gate, active, item in zip(self.gates, self._active_gates(o), getattr(o, name)):
                wanted = used and active and (name, gate) != ("peephole", "cell")
                fault = "is missing" if wanted else "must be omitted"
                require((item is not None) == wanted, f"the {gate} gate's {name} operand {fault}")
        require(o.has("aux") == o.has("aux_weights"), "aux and aux_weights must come together")
        require(o.projection or not o.projection_bias, "a projection_bias needs a projection")

    def _expected_shapes(
        self, o: Operands[TensorType], n: Extents
    ) -> Iterator[tuple[str, TensorType, Shape]]:
        aux_width = o.aux.shape[-1:] if o.aux else ()
        diagonal = present(o.recurrent)[0].rank == 1 and n.units == n.outputs
        shapes: dict[str, Shape] = {
            "weights": (n.units, n.inputs),
            "recurrent": (n.units,) if diagonal else (n.units, n.outputs),
            "aux_weights": (n.units, *aux_width),
            "aux": (*o.x.shape[:2], *(aux_width or (1,))),
            "projection": (n.outputs, n.units),
            "projection_bias": (n.outputs,),
            "h": (n.batch, n.outputs),
            "c": (n.batch, n.units),
            "lengths": (n.batch,),
        }
        for name in (each.name for each in fields(o)[1:]):
            operand = getattr(o, name)
            items = {name: operand}
            if name in PER_GATE:
                items = {f"{gate} gate's {name}": item for gate, item in zip(self.gates, operand)}
            for label, item in items.items():
                if item is not None:
                    yield label, item, shapes.get(name, (n.units,))

    def evaluate(self, *arrays: Array | None) -> tuple[Array, ...]:
        o = self.name(arrays)
        if not o.x.size:
            n = self.extents(o)
            shapes = (*o.x.shape[:2], n.outputs), (n.batch, n.outputs), (n.batch, n.units)
            y, *zeros = (np.zeros(dims.static(shape), o.x.dtype) for shape in shapes)
            kept = (None, None) if self.resets_if_empty or o.lengths is not None else (o.h, o.c)
            return y, *(zero if state is None else state for state, zero in zip(kept, zeros))
        return self.walk(o, self.stepper(o))

    def stepper(self, o: Operands[Array]) -> Step:
        """Return a function from a time step and the states before it to the states after it."""
        raise NotImplementedError

    def walk(self, o: Operands[Array], step: Step) -> tuple[Array, ...]:
        n = self.extents(o)
        steps, batch, units, outputs = dims.static((n.steps, n.batch, n.units, n.outputs))
        given = [(o.h, outputs), (o.c, units)][: len(self.states)]
        state: Sequence[Array] = [
            np.zeros((batch, width), o.x.dtype) if s is None else s for s, width in given
        ]
        if o.lengths is not None:
            inside = o.lengths.min() >= 0 and o.lengths.max() <= steps
            require(inside, f"a sequence length is outside 0 to {steps}")
            state = [np.where(o.lengths[:, None] > 0, each, 0) for each in state]
        y = np.empty((steps, batch, outputs), state[0].dtype)
        for t in reversed(range(steps)) if self.reverse else range(steps):
            after = step(t, state)
            y[t] = after[0]
            if o.lengths is not None:
                ended = t >= o.lengths
                y[t, ended] = 0
                after = [np.where(ended[:, None], old, new) for old, new in zip(state, after)]
            state = after
        return self.by_time(y), *state

    def by_time(self, sequence: Array) -> Array:
        """Convert a sequence from this op's layout to time major, or back."""
        return sequence if self.time_major else sequence.swapaxes(0, 1)

    def input_terms(self, o: Operands[Array]) -> Array:
        """Return what the inputs add to the gates, for all steps at once: [T, B, gates * U]."""
        total = None
        for x, gates in ((o.x, o.weights), (o.aux, o.aux_weights)):
            if x is not None:
                rows = self.by_time(x).reshape(-1, x.shape[-1])
                product = rows @ np.concatenate(present(gates)).T
                total = product if total is None else total + product
        assert total is not None
        return np.asarray(total).reshape(*self.by_time(o.x).shape[:2], -1)

    def clipped(self, argument: Array) -> Array:
        clip = self.gate_clip
        return argument if clip is None else np.clip(argument, -clip, clip)


def operands_of(node: Node[Recurrent]) -> Operands[Value]:
    return node.op.name(node.inputs)
