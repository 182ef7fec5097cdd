"""What LiteRT's GPU accelerator computes rightly, and what it takes at all.

It holds every tensor in four axes, and its kernels disagree on where those of a smaller rank go. So
most remedies add leading axes. Each limit was measured on the accelerator and in LiteRT.js.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.ir import BOOL, F32, I32, AxisChange, Node, OpTable, Value, constant, dims, replay
from lstmconv.ir.rewrite import Replacement
from lstmconv.ops import Binary, Pad, Softmax
from lstmconv.passes.kernels import ANY, Condition, Kernel
from lstmconv.passes.legalize.decompositions.indexing import compared_with_each_index
from lstmconv.passes.legalize.decompositions.layers import SAME_BATCHES, is_depthwise, split_groups
from lstmconv.passes.legalize.idioms import Pick, Split, Stack
from lstmconv.passes.simplify.chains import chain_behind

RANK = 4
"""An operator with a tensor of a higher rank stays on the CPU."""
_OPERATORS = """
    ABS ADD ARG_MAX ATAN2 AVERAGE_POOL_2D BATCH_MATMUL CAST CEIL CONCATENATION CONV_2D COS
    CUMSUM DEPTHWISE_CONV_2D DEQUANTIZE DIV DYNAMIC_UPDATE_SLICE ELU EQUAL EXP FLOOR FLOOR_DIV
    FLOOR_MOD FULLY_CONNECTED GATHER GELU HARD_SWISH LEAKY_RELU LESS LESS_EQUAL LOG LOGICAL_AND
    LOGICAL_NOT LOGICAL_OR LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL
    PACK PAD PADV2 POW PRELU QUANTIZE REDUCE_MAX REDUCE_MIN REDUCE_PROD RELU RELU6 RELU_N1_TO_1
    RESHAPE RESIZE_BILINEAR REVERSE_V2 ROUND RSQRT SELECT_V2 SIGN SIN SLICE SOFTMAX SPLIT SQRT
    STRIDED_SLICE SUB SUM TANH TILE TOPK_V2 TRANSPOSE UNPACK"""
OPERATORS = frozenset(_OPERATORS.split())
_LANES = 4
_MAX_COMPARISONS = 1 << 18
_MAX_SLICES = 32
_COMMUTATIVE = ("add", "mul", "minimum", "maximum", "equal", "not_equal")


def _restored(results: Sequence[Value], node: Node[Any]) -> list[Value]:
    return [ops.reshape(new, old.shape) for new, old in zip(results, node.outputs)]


def _with_ones(node: Node[Any], before: int, after: int = 0) -> Replacement:
    """Run the op on an input with more axes, of size 1."""
    x = node.input
    shape = (*[1] * before, *x.shape, *[1] * after)
    sources = (*[None] * before, *range(x.rank), *[None] * after)
    op = node.op if node.op.core_rank else node.op.change_axes(AxisChange(sources, shape, x.rank))
    return _restored(op.apply(ops.reshape(x, shape), *node.inputs[1:]), node)


def _ranked(text: str, holds: Callable[[Node[Any]], object], rank: int = RANK) -> Condition:
    return Condition(
        text,
        lambda node: node.input.rank >= rank or holds(node),
        lambda node: _with_ones(node, rank - node.input.rank),
    )


def _from_rank(rank: int) -> Condition:
    return _ranked(f"it has {rank} axes or more", lambda node: False, rank)


def _is_fixed(x: Value) -> bool:
    """A compact constant may still wait for its reshapes to fold."""
    return ops.is_constant(chain_behind(x)[0])


def _meets_constant_rightly(node: Node[Binary]) -> bool:
    x, fixed = sorted(node.operands, key=_is_fixed)
    shape = node.output.shape
    if len(shape) > RANK or fixed.type.size == 1 or _is_fixed(x) == _is_fixed(fixed):
        return True
    is_whole = x.rank == len(shape) and x.shape[:-1] == shape[:-1]
    if fixed.rank < len(shape):
        return is_whole and (fixed.type.is_float or bool(fixed.type.quantization))
    return is_whole and (fixed.rank == RANK or fixed.shape[0] == 1)


def _with_whole_operand(node: Node[Binary]) -> Replacement:
    rows = ops.with_rank(node.output, RANK).shape[:-1]
    raised = (ops.with_rank(x, RANK) for x in node.operands)
    whole = (x if _is_fixed(x) else ops.broadcast(x, (*rows, x.shape[-1])) for x in raised)
    return _restored([node.op(*whole)], node)


def _is_rounded(x: Value) -> bool:
    """The accelerator may hold one int32 as a float."""
    number = x.data.item() if x.dtype == I32 and x.data is not None and x.data.size == 1 else 0
    return float(np.float32(number)) != number


def _with_number_twice(node: Node[Binary]) -> Replacement:
    columns = (ops.reshape(x, (x.type.size, 1)) for x in node.operands)
    operands = (constant(np.tile(x.data, 2)) if x.data is not None else x for x in columns)
    return _restored([ops.narrow(node.op(*operands), 1, 0, 1)], node)


def _keeps_order(node: Node[Binary]) -> bool:
    first, second = node.operands
    is_fixed = first.dtype == I32 and first.data is not None and first.data.size > 1
    return not is_fixed or second.data is not None or node.op.kind in _COMMUTATIVE


def _with_constant_computed(node: Node[Binary]) -> Value:
    fixed, x = node.operands
    return node.op(ops.minimum(ops.maximum(x, fixed), fixed), x)


def _has_plain_power(node: Node[Binary]) -> bool:
    base, exponent = ops.known_data(node.input), ops.uniform_value(node.operands[1])
    return bool(exponent and exponent % 1) or (base is not None and bool((base > 0).all()))


def _has_whole_lanes(node: Node[ops.Conv]) -> bool:
    outputs, *_, inputs = node.operands[1].shape
    lanes = (dims.divide(count, _LANES) for count in (inputs, outputs // node.op.groups))
    return node.op.groups == 1 or is_depthwise(node) or None not in lanes


def _is_left_to_segments(node: Node[ops.ScatterReduce]) -> bool:
    """LiteRT learns the size of a segment reduction only by running, so no GPU loads that file."""
    count = node.input.type.size * node.operands[1].type.size
    return node.op.kind == "sum" or not isinstance(count, int) or count > _MAX_COMPARISONS


def _row_rank(row: Value) -> int:
    """The accelerator misplaces a row in a stack of rank 2 or 3, and garbles one of integers."""
    return max(row.rank, RANK - 1 if row.type.is_float else RANK)


def _with_rows_raised(node: Node[ops.Loop]) -> Replacement:
    op, count = node.op, node.op.carried

    def step(state: Sequence[Value]) -> Sequence[Value]:
        results = replay(op.body, [*state, *node.operands[count:]])
        return *results[:count], *(ops.with_rank(row, _row_rank(row)) for row in results[count:])

    results = ops.loop(op.counter, op.trips, node.operands[:count], step, op.room, op.varying)
    stacks = zip(results[count:], node.outputs[count:])
    return *results[:count], *(ops.reshape(new, old.shape) for new, old in stacks)


_ELEMENTWISE = (
    Condition("constant integers come second", _keeps_order, _with_constant_computed),
    Condition("a constant meets a whole operand", _meets_constant_rightly, _with_whole_operand),
    Condition(
        "no single integer is too large for a float",
        lambda node: not any(map(_is_rounded, node.operands)),
        _with_number_twice,
    ),
)
_RANKED_CONDITION = Condition(
    "its condition has the rank of its result",
    lambda node: node.input.rank == node.output.rank or node.input.type.size == 1,
    lambda node: node.op(ops.with_rank(node.input, node.output.rank), *node.operands[1:]),
)
_WHOLE_LANES = Condition("its groups have multiples of 4 channels", _has_whole_lanes, split_groups)
_CHANNELS_IN_ORDER = Condition(
    "it does not reverse its last axis",
    lambda node: node.op.steps[-1:] != (-1,) or not 1 < node.input.rank <= RANK,
    lambda node: _with_ones(node, 0, 1),
)
_RANKED_ROWS = Condition(
    "it stacks in rank 4",
    lambda n: all(row.rank == _row_rank(row) for row in n.op.body.outputs[n.op.carried :]),
    _with_rows_raised,
)
_NOT_RANK_3 = _ranked("it does not have 3 axes", lambda node: node.input.rank != 3)
_NOT_FIRST_AXIS = _ranked("it is not on the first axis", lambda node: node.op.axis)
_FORESEEN = Condition(
    "it sums, or has dynamic or large sizes", _is_left_to_segments, compared_with_each_index
)
_ZEROS = Condition("it pads with zeros", lambda node: not node.op.value)
_POWER = Condition("its base is positive, or its exponent a fraction", _has_plain_power)


def _when(*conditions: Condition) -> Kernel:
    return Kernel(ANY, when=conditions)


def _in_browsers(condition: Condition) -> Condition:
    """Only LiteRT.js needs this, and it runs only fixed sizes."""
    return replace(
        condition, holds=lambda node: not node.output.type.is_static or condition.holds(node)
    )


def _unless(type_: str, kernel: Kernel, *conditions: Condition) -> Kernel:
    """A node of this type that fails a condition is widened or decomposed."""
    others = " ".join(name for name in ANY.split() if name != type_)
    special = replace(kernel, when=(*kernel.when, *conditions)) if conditions else None
    return replace(kernel, types=others, otherwise=special)


RIGHT = OpTable[Kernel].of(
    ([Binary], _when(*_ELEMENTWISE)),
    (Binary.variants("pow"), _unless("f32", _when(*_ELEMENTWISE), _POWER)),
    ([ops.Where], _when(_RANKED_CONDITION)),
    ([ops.Slice], _when(_CHANNELS_IN_ORDER)),
    ([Pad], _when(_NOT_RANK_3)),
    (Pad.variants("constant"), _unless("i32", _when(_NOT_RANK_3), _ZEROS)),
    ([ops.CumSum], _when(_NOT_FIRST_AXIS)),
    ([ops.ScatterReduce], _when(_FORESEEN)),
    ([ops.TopK], _when(_from_rank(RANK + 1))),
    ([Softmax], _when(_from_rank(2))),
    ([ops.Dense], _when(_from_rank(2))),
    ([ops.MatMul], _when(_in_browsers(SAME_BATCHES))),
    ([ops.Conv], _when(_in_browsers(_WHOLE_LANES))),
    ([ops.Loop], _when(_RANKED_ROWS)),
)
"""The accelerator takes the other forms of these ops too, and silently miscomputes them."""
_UNTAKEN = Kernel("")
_VARIES = Condition(
    "its place or its input's size varies",
    lambda node: not (dims.is_static(node.op.indices) and node.input.type.is_static),
)
ROWS_BY_SLICE = OpTable[Kernel](
    RIGHT | OpTable[Kernel].of(([Pick], _when(_VARIES)), (Split.variants("unstack"), _UNTAKEN))
)
"""Neither the GPU nor XNNPACK takes a slice that drops its axis. Without any, steps run faster."""


def _selects_whole(node: Node[ops.Where]) -> bool:
    chosen = (x for x in node.operands[1:] if x.shape not in ((), (1,)))
    return node.output.rank != 2 and all(x.shape == node.output.shape for x in chosen)


def _with_whole_choices(node: Node[ops.Where]) -> Replacement:
    (condition, *choices), rank = node.operands, max(node.output.rank, RANK)
    shape = ops.with_rank(node.output, rank).shape
    raised = (ops.with_rank(x, rank) for x in choices)
    whole = (ops.reshape(x, [1]) if x.type.size == 1 else ops.broadcast(x, shape) for x in raised)
    return _restored([ops.where(ops.with_rank(condition, rank), *whole)], node)


def _with_flat_indices(node: Node[ops.Gather]) -> Replacement:
    return _restored([node.op(node.input, ops.reshape(node.operands[1], [-1]))], node)


def _by_forward_steps(node: Node[ops.Slice]) -> Value:
    op, x = node.op, node.input
    for axis in op.core_axes(x.shape):
        start, count, step = op.starts[axis], op.counts[axis], op.steps[axis]
        x = ops.narrow(x, axis, start + (count - 1) * min(step, 0), count, abs(step))
        x = ops.reverse(x, axis) if step < 0 else x
    return x


def _steps_forwards(node: Node[ops.Slice]) -> bool:
    op, shape = node.op, node.input.shape
    is_reversal = op.counts == shape and len(op.core_axes(shape)) == 1
    return is_reversal or all(step > 0 for step in op.steps)


def _log_by_sums(node: Node[Softmax]) -> Value:
    x, axes = node.input, [node.op.axis]
    shifted = ops.sub(x, ops.reduce("max", x, axes, keep=True))
    return ops.sub(shifted, ops.log(ops.reduce("sum", ops.exp(shifted), axes, keep=True)))


_NO_LOGARITHM = Condition("it takes no logarithm", lambda node: False, _log_by_sums)
_WHOLE_CHOICES = Condition("each choice is whole", _selects_whole, _with_whole_choices)
_FLAT_INDICES = Condition(
    "its indices are a vector", lambda node: node.operands[1].rank == 1, _with_flat_indices
)
_FORWARDS = Condition("it steps forwards, or only reverses", _steps_forwards, _by_forward_steps)
_THROUGH_FLOATS = Condition(
    "a bool becomes a float, or comes of one",
    lambda node: {node.input.dtype, node.output.dtype} != {BOOL, I32},
    lambda node: node.op(ops.cast(node.input, F32)),
)
_COMPUTED_INPUT = Condition(
    "it is no product of constants",
    lambda node: not all(map(ops.is_constant, node.operands)),
    lambda node: node.op(*(x and ops.expanded(x) for x in node.inputs)),
)
_MAXIMUM = Condition(
    "it finds a maximum",
    lambda node: node.op.kind == "max" or not node.input.type.is_float,
    lambda node: replace(node.op, kind="max")(ops.neg(node.input)),
)


def _of_rank_4(*conditions: Condition) -> Kernel:
    return Kernel(ANY, rank=RANK, when=conditions)


TAKEN = OpTable[Kernel](
    RIGHT
    | OpTable[Kernel].of(
        ([Pick, Stack, *Split.variants("unstack")], _UNTAKEN),
        ([Split], Kernel("f32 qi8", rank=RANK)),
        (Pad.variants("symmetric"), _UNTAKEN),
        (Pad.variants("constant"), _unless("i32", _of_rank_4(_from_rank(RANK)), _ZEROS)),
        (Softmax.variants("log"), _when(_NO_LOGARITHM)),
        ([ops.Tile, ops.Broadcast], _unless("bool", _of_rank_4())),
        ([ops.Unary, ops.Clip, ops.Transpose, ops.Concat, ops.Reduce], _of_rank_4()),
        ([ops.MatMul], _of_rank_4(SAME_BATCHES)),
        ([Binary], _of_rank_4(*_ELEMENTWISE)),
        ([ops.Where], _of_rank_4(_RANKED_CONDITION, _WHOLE_CHOICES)),
        ([ops.Slice], _unless("bool", _of_rank_4(_FORWARDS, _from_rank(3), _CHANNELS_IN_ORDER))),
        ([Pad], _of_rank_4(_from_rank(RANK))),
        ([ops.Gather], _of_rank_4(_FLAT_INDICES)),
        ([ops.Cast], _of_rank_4(_THROUGH_FLOATS)),
        ([ops.CumSum], _unless("i32", _of_rank_4(_NOT_FIRST_AXIS))),
        ([ops.ArgReduce], _when(_MAXIMUM)),
        ([Softmax], _of_rank_4(_from_rank(2))),
        ([ops.Dense], _of_rank_4(_from_rank(2), _COMPUTED_INPUT)),
    )
)
"""These forms also stay on the GPU. They need no PACK or UNPACK, which MediaTek's NPUs lack."""


def _gather_fixed_places(node: Node[ops.Gather]) -> Replacement:
    """Take a few runs as slices. Otherwise a matrix of indices keeps the gather on the CPU."""
    (x, indices), axis = node.operands, node.op.axis
    assert indices.data is not None
    places = enumerate(indices.data.ravel().tolist())
    runs = [[at for _, at in run] for _, run in groupby(places, lambda each: each[1] - each[0])]
    if not 0 < len(runs) <= _MAX_SLICES:
        return _restored([node.op(x, ops.reshape(indices, (1, -1)))], node)
    parts = [ops.narrow(x, axis, run[0], len(run)) for run in runs]
    return _restored([ops.concat(parts, axis)], node)


_COMPUTED_INDICES = Condition(
    "its indices are computed",
    lambda node: node.operands[1].data is None or node.operands[1].rank != 1,
    _gather_fixed_places,
)
_FLAT_OR_FIXED = replace(
    _FLAT_INDICES,
    holds=lambda node: node.operands[1].rank == 1 or node.operands[1].data is not None,
)
TAKEN_IN_BROWSERS = OpTable[Kernel](TAKEN | {ops.Gather: _when(_COMPUTED_INDICES, _FLAT_OR_FIXED)})
"""On WebGPU, LiteRT.js loads no file that gathers by a constant vector."""
