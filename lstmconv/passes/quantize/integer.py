"""Quantizing the tensors of a calibrated model.

Each op's result passes through Quantize and Dequantize, and fusion makes integer ops of those.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.ir import F32, I8, I16, DType, Graph, Inputs, Node, Value, replay
from lstmconv.ops import Quantize, dequantize
from lstmconv.passes.plan import Plan
from lstmconv.passes.quantize import cells, trained
from lstmconv.passes.quantize.calibration import Statistics
from lstmconv.passes.quantize.fusion import is_uniform, quantizer_of, stored
from lstmconv.passes.quantize.kernels import COMMON_ACTIVATIONS, awaits_activation, kernel_of
from lstmconv.passes.quantize.needs import needed_ranges, useful_range
from lstmconv.passes.quantize.qdq import clipped
from lstmconv.passes.quantize.scales import EVERYTHING, Range, min_scale
from lstmconv.passes.quantize.states import owner, state_quantizers
from lstmconv.passes.quantize.weights import int8_matrices
from lstmconv.passes.target import Target


@dataclass(frozen=True)
class QuantizerContext:
    """A graph shares these with the graphs inside it."""

    seen: Statistics
    target: Target
    plan: Plan
    lowered: Callable[[Node[Any], bool, DType, float], Graph]
    """This gives a recurrent layer in ordinary ops, whose values calibration has seen."""
    trained: frozenset[Quantize]
    ports: Mapping[Value, DType]
    """These inputs of the model are quantized, to these types."""


class Quantizer:
    """Visits the float graph's nodes. `old` values are that graph's; `new` ones are real too."""

    def __init__(
        self,
        graph: Graph,
        dtypes: Mapping[Node[Any], DType],
        context: QuantizerContext,
        pins: Iterable[tuple[Value, Quantize]] = (),
    ) -> None:
        """Only the nodes in `dtypes` are quantized."""
        self.graph, self._dtypes, self.context = graph, dtypes, context
        self._seen, self._target = context.seen, context.target
        self._nodes = set(graph.nodes)
        self._needed = needed_ranges(graph, context.seen, dtypes)
        self._pinned: dict[Value, Quantize] = {}
        for value, quantize in (*trained.activations(graph), *pins):
            self._pin(value, quantize)
        self._states = state_quantizers(
            graph, context.seen, context.target, context.plan, dtypes, self._pinned, context.ports
        )

    def outputs(self, inputs: Sequence[Value]) -> tuple[Value, ...]:
        return replay(self.graph, inputs, visit=self._visit)

    def entry(self, old: Value, fed_by: Value, dtype: DType) -> Quantize:
        """Choose one quantization for an input and for the output that is fed back to it."""
        held = (self._states.get((old, name, dtype)) for name in "ch")
        own = next(filter(None, (*held, self._pinned.get(old))), None)
        return own or (self._seen.range(old) | self._seen.range(fed_by)).with_headroom(dtype)

    def quantizer_for(self, old: Value, dtype: DType) -> Quantize:
        if (pinned := self._pinned.get(old)) and pinned.dtype == dtype:
            return pinned
        range_ = useful_range(old, self._seen, self._needed.get(old, EVERYTHING))
        return range_.quantizer(dtype) if ops.is_constant(old) else range_.with_headroom(dtype)

    def _pin(self, old: Value, quantize: Quantize) -> None:
        """This is the value's quantization, from where it is computed."""
        self._pinned[old] = quantize
        node = old.producer
        if node in self._nodes and node and node.op.moves_only:
            for source in node.data_operands:
                suits = self.graph.uses[source] == 1 or self._seen.range(source).fits(quantize)
                if suits and source.type.size == old.type.size:
                    self._pin(source, quantize)

    def _visit(self, node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        op, given, dtype = node.op, [value for value in inputs if value], self._dtypes.get(node)
        if node not in self._nodes or not given:
            return None
        if isinstance(op, ops.Loop):
            inner = (self._dtypes[each] for each in op.body.walk() if each in self._dtypes)
            return self._loop(node, given, dtype) if (dtype := next(inner, None)) else None
        if dtype is None or node.input.dtype != F32:
            return None
        if isinstance(op, ops.Recurrent):
            return self._cell(node, op.name(inputs), dtype)
        if isinstance(op, ops.Gather) and ops.is_constant(node.input):
            table = stored(given[0])
            if not (table and is_uniform(table)):
                table = self._seen.range(node.input).quantizer(I8)(ops.expanded(given[0]))
            return [op(dequantize(table), given[1])]
        if isinstance(op, ops.Clip) and op not in COMMON_ACTIVATIONS:
            return [self._clip(node, given[0], dtype)]
        if node.input.producer and self._awaits_activation(node.input.producer):
            return [dequantize(self.quantizer_for(node.output, dtype)(op(*given)))]
        kernel = kernel_of(op, dtype)
        weighted = isinstance(op, ops.Weighted)
        if not kernel or (weighted and not all(map(ops.is_constant, given[1:]))):
            return None
        x = self._as_quantized(node.input, given[0], dtype)
        if weighted:
            result = op(dequantize(x), dequantize(self._weights(node, x)), inputs[2])
        else:
            others = (
                self._as_quantized(*each, dtype) for each in zip(node.operands[1:], given[1:])
            )
            result = op(*map(dequantize, (x, *others)))
        if self._awaits_activation(node):
            return [result]
        if kernel.outputs:
            return [dequantize(Quantize(dtype, kernel.outputs[dtype])(result))]
        is_free = kernel.rescales or len(given) > 1
        quantize = self.quantizer_for(node.output, dtype) if is_free else quantizer_of(x)
        return [dequantize(quantize(result))]

    def _clip(self, node: Node[ops.Clip], x: Value, dtype: DType) -> Value:
        """A value that is pinned to a clip's own range saturates there, and needs no operator."""
        op, pinned = node.op, self._pinned.get(node.input)
        if pinned and Range.held_by(pinned, margin=-1) in Range(op.low, op.high):
            return (
                x if (kept := stored(x)) and quantizer_of(kept) == pinned else dequantize(pinned(x))
            )
        return clipped(op, self.quantizer_for(node.output, dtype), x)

    def _weights(self, node: Node[Any], x: Value) -> Value:
        weights, *bias = node.operands[1:]
        scale, integers = quantizer_of(x).quantization.scale, self._target.integers
        per_channel = integers.per_channel or not isinstance(node.op, ops.Dense)
        per_channel = per_channel or (
            integers.scales_unlike_rows and cells.has_unlike_rows(weights)
        )
        return trained.rounded_weights(
            weights,
            per_channel=per_channel,
            min_scale=min_scale(np.asarray(ops.known_data(bias[0])), scale, x.dtype) if bias else 0,
            moments=self._seen.moments(weights),
        )

    def _cell(self, node: Node[Any], o: ops.Operands[Value], dtype: DType) -> Sequence[Value]:
        x, context = self._as_quantized(node.input, o.x, dtype), self.context
        states = [self._states[owner(self.graph, node, n), n, dtype] for n in node.op.states]
        h, c = states[0], states[-1]
        if cells.is_16x8(node, self._target, context.plan):
            y = self._states[owner(self.graph, node, "h"), "y", dtype]
            results = cells.cell_16x8(node.op, replace(o, x=x), states, y, self._seen.moments)
            return [dequantize(each) for each in results]
        if cells.is_fused(node, context.plan):
            results = cells.integer_lstm(node, replace(o, x=x), h, c, self._seen)
            return [dequantize(each) for each in results]

        def start(value: Value | None, quantize: Quantize) -> Value | None:
            is_real = value and not ops.is_constant(value) and not stored(value)
            return dequantize(quantize(value)) if is_real else value

        o = replace(o, x=dequantize(x), h=start(o.h, h), c=start(o.c, c))
        if context.plan.in_integers(node):
            runs_away = cells.cell_limit(node, self._seen) < math.inf
            limit = Range.held_by(c).high if runs_away else math.inf
            graph = context.lowered(
                node, cells.is_loop(node, self._target, context.plan), dtype, limit
            )
            limited = (n.input for n in graph.find(ops.Clip) if n.op == ops.Clip(-limit, limit))
            pins = (*zip(graph.outputs, (h, h, c)), *((value, c) for value in limited))
            inner = Quantizer(graph, dict.fromkeys(graph.walk(), dtype), context, pins)
            given = dict(zip(node.inputs, o.flat()))
            reals = inner.outputs([given[value] or value for value in graph.inputs])
        else:
            per_channel = self._target.integers.per_channel
            reals = node.op.on(int8_matrices(o, per_gate=per_channel, per_row=per_channel))
        return [dequantize(quantize(each)) for quantize, each in zip((h, h, c), reals)]

    def _loop(self, node: Node[ops.Loop], inputs: Sequence[Value], dtype: DType) -> Sequence[Value]:
        """The body computes in 16 bits, as errors add up from trip to trip. Stacks need not."""
        op, count = node.op, node.op.carried
        inputs = [*map(self._int16_source, inputs[:count]), *inputs[count:]]

        def kind(k: int, old: Value) -> Quantize:
            return (
                self._carried(node, k, inputs[k]) if k < count else self.quantizer_for(old, dtype)
            )

        kinds = [kind(k, old) if old.dtype == F32 else None for k, old in enumerate(node.outputs)]
        wide = [(old, q) for old, q in zip(op.body.outputs, kinds) if q and q.dtype == I16]
        inside = {each: I16 for each in op.body.walk() if each in self._dtypes}
        pins = [(old, q) for old, q in self._pinned.items() if old.producer in inside]
        body = Quantizer(op.body, inside, self.context, (*pins, *reversed(wide)))

        def held(values: Sequence[Value]) -> list[Value]:
            return [q(value) if q else value for q, value in zip(kinds, values)]

        def real(values: Sequence[Value]) -> list[Value]:
            return [dequantize(value) if q else value for q, value in zip(kinds, values)]

        def step(state: Sequence[Value]) -> Sequence[Value]:
            return held(body.outputs([*real(state), *inputs[count:]]))

        return real(ops.loop(op.counter, op.trips, held(inputs[:count]), step, op.room, op.varying))

    def _int16_source(self, x: Value) -> Value:
        """Return the 16 bits that an earlier loop ended with, if x is those rounded to 8."""
        narrowed = (kept := stored(x)) and kept.made_by(Quantize)
        is_own = narrowed and narrowed.op not in self.context.trained
        wide = stored(narrowed.input) if narrowed and is_own else None
        return dequantize(wide) if wide and wide.dtype == I16 else x

    def _carried(self, node: Node[ops.Loop], index: int, start: Value) -> Quantize:
        """Quantize a carried value as before the loop, after it or in its stack, if any fits."""
        body = node.op.body
        needed = self._seen.range(node.operands[index]) | self._seen.range(body.outputs[index])
        ends = (v for v, old in zip(node.outputs, body.outputs) if old is body.outputs[index])
        given = stored(start)
        known = [given and quantizer_of(given), *map(self._pinned.get, ends)]
        # A range has room for samples yet to come, which a saturating cell has no use for.
        if (clip := body.outputs[index].made_by(ops.Clip)) and clip.input in self._pinned:
            needed &= Range(clip.op.low, clip.op.high)
        fitting = (q for q in known if q and q.dtype == I16 and needed.fits(q))
        return next(fitting, needed.with_headroom(I16))

    def _as_quantized(self, old: Value, new: Value, dtype: DType) -> Value:
        """Return `new` as an integer kernel reads it."""
        kept = stored(new)
        if kept and kept.dtype == dtype and is_uniform(kept):
            return kept
        return self.quantizer_for(old, dtype)(ops.expanded(new))

    def _awaits_activation(self, node: Node[Any]) -> bool:
        if node not in self._dtypes or not awaits_activation(self.graph, node):
            return False
        return self.graph.users[node.output][0] in self._dtypes
