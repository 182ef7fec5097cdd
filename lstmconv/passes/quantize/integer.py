"""Quantizing every tensor of a calibrated model.

Each op's result passes through Quantize and Dequantize, and fusion makes integer ops of those.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.ir import F32, I8, I16, DType, Graph, Inputs, Node, Value, replay
from lstmconv.ops import Quantize, dequantize
from lstmconv.passes.quantize import cells, trained
from lstmconv.passes.quantize.calibration import Statistics
from lstmconv.passes.quantize.fusion import is_uniform, quantizer_of, stored
from lstmconv.passes.quantize.kernels import kernel_of
from lstmconv.passes.quantize.qdq import clipped
from lstmconv.passes.quantize.scales import Range, min_scale
from lstmconv.passes.quantize.states import owner, state_quantizers
from lstmconv.passes.quantize.weights import int8_matrices
from lstmconv.passes.target import Target

_ACTIVATIONS = (ops.relu, ops.relu6)
"""The clips that every runtime has an integer kernel for."""


class Quantizer:
    """Visits the float graph's nodes. `old` values are that graph's; `new` ones are real too."""

    def __init__(
        self, graph: Graph, seen: Statistics, target: Target, dtype: DType, fused: set[Node[Any]]
    ) -> None:
        self.graph, self.seen, self.target, self.dtype = graph, seen, target, dtype
        self.trained = {node.op for node in graph.find(Quantize)}
        self.unrounded: set[Value] = set()
        """These stay floats."""
        self._fused = fused
        self._nodes = set(graph.nodes)
        self._pinned: dict[Value, Quantize] = {}
        for value, quantize in trained.activations(graph):
            self._pin(value, quantize)
        self._states = state_quantizers(graph, seen, target, dtype, fused, self._pinned)

    def outputs(self, inputs: Sequence[Value]) -> tuple[Value, ...]:
        return replay(self.graph, inputs, visit=self._visit)

    def entry(self, old: Value, fed_by: Value) -> Quantize:
        """Choose one quantization for an input and for the output that is fed back to it."""
        held = self._states.get((old, "c")) or self._states.get((old, "h")) or self._pinned.get(old)
        return held or (self.seen.range(old) | self.seen.range(fed_by)).with_headroom(self.dtype)

    def quantizer_for(self, old: Value) -> Quantize:
        if (pinned := self._pinned.get(old)) and pinned.dtype == self.dtype:
            return pinned
        if ops.is_constant(old):
            return self.seen.range(old).quantizer(self.dtype)
        needed = Range()
        for user in self.graph.users.get(old, []):
            needed |= self._needed_by(user)
        whole = old in self.graph.outputs or not needed.peak
        return (self.seen.range(old) if whole else self.seen.range(old) & needed).with_headroom(
            self.dtype
        )

    def _pin(self, old: Value, quantize: Quantize) -> None:
        """This is the value's quantization, from where it is computed."""
        self._pinned[old] = quantize
        node = old.producer
        if node in self._nodes and node and node.op.moves_only:
            for source in node.data_operands:
                suits = self.graph.uses[source] == 1 or self.seen.range(source).fits(quantize)
                if suits and source.type.size == old.type.size:
                    self._pin(source, quantize)

    def _inside(
        self, graph: Graph, dtype: DType, pins: Iterable[tuple[Value, Quantize]]
    ) -> "Quantizer":
        inner = Quantizer(graph, self.seen, self.target, dtype, self._fused)
        inner.trained = self.trained
        for old, quantize in pins:
            inner._pin(old, quantize)
        return inner

    def _visit(self, node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        op, given = node.op, [value for value in inputs if value]
        if node not in self._nodes or not given or not self.unrounded.isdisjoint(node.outputs):
            return None
        if isinstance(op, ops.Loop) and self.target.integers.other_cells == "loop":
            read = (value for inner in op.body.walk() for value in inner.operands)
            return self._loop(node, given) if self.unrounded.isdisjoint(read) else None
        if node.input.dtype != F32:
            return None
        if isinstance(op, ops.Recurrent):
            return self._cell(node, op.name(inputs))
        if isinstance(op, ops.Gather) and ops.is_constant(node.input):
            table = stored(given[0])
            if not (table and is_uniform(table)):
                table = self.seen.range(node.input).quantizer(I8)(ops.expanded(given[0]))
            return [op(dequantize(table), given[1])]
        if isinstance(op, ops.Clip) and op not in _ACTIVATIONS:
            return [clipped(op, self.quantizer_for(node.output), given[0])]
        if node.input.producer and self._awaits_activation(node.input.producer):
            return [dequantize(self.quantizer_for(node.output)(op(*given)))]
        kernel = kernel_of(op, self.dtype)
        weighted = isinstance(op, ops.Weighted)
        if not kernel or (weighted and not all(map(ops.is_constant, given[1:]))):
            return None
        x = self._as_quantized(node.input, given[0])
        if weighted:
            result = op(dequantize(x), dequantize(self._weights(node, x)), inputs[2])
        else:
            others = map(self._as_quantized, node.operands[1:], given[1:])
            result = op(*map(dequantize, (x, *others)))
        if self._awaits_activation(node):
            return [result]
        if kernel.outputs:
            return [dequantize(Quantize(self.dtype, kernel.outputs[self.dtype])(result))]
        free = kernel.rescales or len(given) > 1
        return [dequantize((self.quantizer_for(node.output) if free else quantizer_of(x))(result))]

    def _weights(self, node: Node[Any], x: Value) -> Value:
        weights, *bias = node.operands[1:]
        scale = quantizer_of(x).quantization.scale
        return trained.rounded_weights(
            weights,
            per_channel=self.target.integers.per_channel or not isinstance(node.op, ops.Dense),
            min_scale=min_scale(np.asarray(ops.known_data(bias[0])), scale, self.dtype)
            if bias
            else 0,
            moments=self.seen.moments(weights),
        )

    def _cell(self, node: Node[Any], o: ops.Operands[Value]) -> Sequence[Value]:
        x = self._as_quantized(node.input, o.x)
        states = [self._states[owner(self.graph, node, name), name] for name in node.op.states]
        h, c = states[0], states[-1]
        if node in self._fused:
            results = cells.integer_lstm(node, replace(o, x=x), h, c, self.seen)
            return [dequantize(each) for each in results]
        o = replace(o, x=dequantize(x))
        if graph := self.seen.lowered.get(node):
            given = dict(zip(node.inputs, o.flat()))
            inner = self._inside(graph, self.dtype, zip(graph.outputs, (h, h, c)))
            reals = inner.outputs([given[value] or value for value in graph.inputs])
        else:
            reals = node.op.on(int8_matrices(o, self.target.integers.per_channel))
        return [dequantize(quantize(each)) for quantize, each in zip((h, h, c), reals)]

    def _loop(self, node: Node[ops.Loop], inputs: Sequence[Value]) -> Sequence[Value]:
        """The body computes in 16 bits, as errors add up from trip to trip. Stacks need not."""
        op, count = node.op, node.op.carried
        inputs = [*map(self._int16_source, inputs[:count]), *inputs[count:]]

        def kind(k: int, old: Value) -> Quantize:
            return self._carried(node, k, inputs[k]) if k < count else self.quantizer_for(old)

        kinds = [kind(k, old) if old.dtype == F32 else None for k, old in enumerate(node.outputs)]
        wide = [(old, q) for old, q in zip(op.body.outputs, kinds) if q and q.dtype == I16]
        body = self._inside(op.body, I16, reversed(wide))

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
        wide = stored(narrowed.input) if narrowed and narrowed.op not in self.trained else None
        return dequantize(wide) if wide and wide.dtype == I16 else x

    def _carried(self, node: Node[ops.Loop], index: int, start: Value) -> Quantize:
        """Quantize a carried value as before the loop, after it or in its stack, if any fits."""
        body = node.op.body
        needed = self.seen.range(node.operands[index]) | self.seen.range(body.outputs[index])
        ends = (v for v, old in zip(node.outputs, body.outputs) if old is body.outputs[index])
        given = stored(start)
        known = [given and quantizer_of(given), *map(self._pinned.get, ends)]
        fitting = (q for q in known if q and q.dtype == I16 and needed.fits(q))
        return next(fitting, needed.with_headroom(I16))

    def _as_quantized(self, old: Value, new: Value) -> Value:
        """Return `new` as an integer kernel reads it."""
        kept = stored(new)
        if kept and kept.dtype == self.dtype and is_uniform(kept):
            return kept
        return self.quantizer_for(old)(ops.expanded(new))

    def _awaits_activation(self, node: Node[Any]) -> bool:
        """Say whether the node's kernel will apply the activation that follows it."""
        kernel, users = kernel_of(node.op, self.dtype), self.graph.users.get(node.output, [])
        alone = self.graph.uses[node.output] == 1 == len(users)
        return bool(kernel and kernel.activates and alone and users[0].op in _ACTIVATIONS)

    def _needed_by(self, user: Node[Any]) -> Range:
        """Outside this range of its input, an op's result no longer changes by half a step."""
        reach = math.log(2 ** (8 * self.dtype.itemsize + 1))
        if isinstance(user.op, ops.Softmax) and not user.op.log:
            crowd = user.input.shape[user.op.axis]
            if isinstance(crowd, int) and user in self.seen.least_peaks:
                return Range(
                    min(self.seen.least_peaks[user] - reach - math.log(crowd), 0), math.inf
                )
        reach = {ops.sigmoid: reach, ops.tanh: reach / 2}.get(user.op, math.inf)
        return Range(-reach, reach)
