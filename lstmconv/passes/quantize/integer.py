"""Quantizing every tensor of a calibrated model.

Each op's result passes through Quantize and Dequantize, and fusion makes integer ops of those.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.ir import F32, I8, I16, DType, Graph, Inputs, Model, Node, Value, constant, replay
from lstmconv.ops import Quantize, dequantize
from lstmconv.passes.quantize import cells
from lstmconv.passes.quantize.calibration import Pairs, Statistics
from lstmconv.passes.quantize.fusion import fuse_qdq, quantizer_of, stored
from lstmconv.passes.quantize.kernels import kernel_of
from lstmconv.passes.quantize.scales import Range, min_scale, symmetric_weights
from lstmconv.passes.quantize.weights import int8_matrices
from lstmconv.passes.target import Form, Target

_ACTIVATIONS = (ops.relu, ops.relu6)
"""The clips that every runtime has an integer kernel for."""


def _readers(graph: Graph, values: Sequence[Value]) -> Iterator[Node[Any]]:
    """The nodes that read these values, at once or after they were moved."""
    pending, seen = list(values), set()
    for user in (user for value in pending for user in graph.users.get(value, [])):
        if user not in seen:
            seen.add(user)
            pending += user.outputs if user.op.moves_only else ()
            yield user


def holds_indices(graph: Graph, value: Value) -> bool:
    """Keras takes the indices of an embedding as floats, and rounding would change them."""
    casts = (user for user in _readers(graph, [value]) if isinstance(user.op, ops.Cast))
    return value.type.is_float and any(cast.output.dtype.kind in "iu" for cast in casts)


class Quantizer:
    """Visits the float graph's nodes. `old` values are that graph's; `new` ones are real too."""

    def __init__(
        self, model: Model, seen: Statistics, target: Target, dtype: DType, form: Form
    ) -> None:
        self.model, self.seen, self.target, self.dtype = model, seen, target, dtype
        self.graph = model.graph
        self._nodes = set(self.graph.nodes)
        self._integer_cells = (
            cells.integer_cells(self.graph, target, dtype) if form != "loop" else set()
        )
        self._states = self._state_quantizers()

    def quantized(self, pairs: Pairs, float_io: bool) -> Model:
        model, graph = self.model, self.graph
        ports_in, ports_out = len(model.inputs), len(model.outputs)
        fed_by = dict(pairs) | {ports_in + k: ports_out + k for k in range(len(model.states))}
        entries = {
            k: self._entry(old, graph.outputs[fed_by[k]] if k in fed_by else old)
            for k, old in enumerate(graph.inputs)
            if old.dtype == F32 and not holds_indices(graph, old)
        }
        inputs, reals = list(graph.inputs), list(graph.inputs)
        for k, entry in entries.items():
            if float_io and k < ports_in:
                reals[k] = dequantize(entry(inputs[k]))
            else:
                inputs[k] = Value(entry.infer(inputs[k].type))
                reals[k] = dequantize(inputs[k])
        outputs = list(replay(graph, reals, visit=self._visit))
        exits = {fed_by[k]: entry for k, entry in entries.items() if k in fed_by}
        for k, (old, new) in enumerate(zip(graph.outputs, outputs)):
            if old.dtype == F32 and not (float_io and k < ports_out):
                outputs[k] = exits[k](new) if k in exits else stored(new) or self._fitted(old)(new)
        states = tuple(
            replace(state, initial=entries[k].evaluate(state.initial).astype(entries[k].dtype))
            if k in entries
            else state
            for k, state in enumerate(model.states, ports_in)
        )
        return replace(model, graph=fuse_qdq(Graph(tuple(inputs), tuple(outputs))), states=states)

    def _state_quantizers(self) -> dict[tuple[Hashable, str], Quantize]:
        """By owner and name. Cells share one if they start from one input or are joined."""
        layers: dict[tuple[Hashable, str], list[Node[Any]]] = defaultdict(list)
        for node in (node for node in self.graph.nodes if isinstance(node.op, ops.Lstm)):
            for name in node.op.states:
                layers[self._owner(node, name), name].append(node)
        return {key: self._state_quantizer(*key, nodes) for key, nodes in layers.items()}

    def _state_quantizer(self, owner: Hashable, name: str, nodes: list[Node[Any]]) -> Quantize:
        seen = Range()
        for node in nodes:
            start = getattr(ops.operands_of(node), name)
            seen |= self.seen.ranges[node.output if name == "h" else (node, "c")]
            seen |= self.seen.range(start) if start else Range()
        if name == "h":
            projects = any(ops.operands_of(node).projection for node in nodes)
            # The kernels clip around the stored 0, and Android's, which needs layer norm, has none.
            if any(n.op.projection_clip or ops.operands_of(n).has("norm") for n in nodes):
                seen = seen.symmetric
            return cells.hidden_quantizer(seen, self.dtype, not projects and seen.peak <= 1)
        seen |= self.seen.ranges[owner]
        if self._integer_cells.isdisjoint(nodes):
            return seen.roomy(I16 if self.target.integers.int16 else I8)
        clips = [node.op.cell_clip or math.inf for node in nodes]
        return cells.cell_quantizer(seen, max(*clips, seen.peak))

    def _owner(self, node: Node[Any], name: str) -> Hashable:
        start: Value | None = getattr(ops.operands_of(node), name)
        while start and start.producer and start.producer.op.moves_only:
            start = start.producer.input
        if start in self.graph.inputs:
            return start
        ends = node.outputs[:2] if name == "h" else node.outputs[2:]
        joins = (user for user in _readers(self.graph, ends) if isinstance(user.op, ops.Concat))
        return next(joins, node)

    def _entry(self, old: Value, fed_by: Value) -> Quantize:
        held = self._states.get((old, "c")) or self._states.get((old, "h"))
        return held or (self.seen.range(old) | self.seen.range(fed_by)).roomy(self.dtype)

    def _visit(self, node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        op, given = node.op, [value for value in inputs if value]
        if node not in self._nodes or not given or node.input.dtype != F32:
            return None
        if isinstance(op, ops.Recurrent):
            return self._cell(node, op.name(inputs))
        if isinstance(op, ops.Gather) and node.input.data is not None:
            table = Range.of(node.input.data).quantizer(I8)(node.input)
            return [op(dequantize(table), given[1])]
        if isinstance(op, ops.Clip) and op not in _ACTIVATIONS:
            return [self._clipped(node, given[0])]
        if node.input.producer and self._awaits_activation(node.input.producer):
            return [dequantize(self._fitted(node.output)(op(*given)))]
        kernel = kernel_of(op, self.dtype)
        weighted = isinstance(op, ops.Weighted)
        if not kernel or (weighted and any(value.data is None for value in given[1:])):
            return None
        x = self._held(node.input, given[0])
        if weighted:
            result = op(dequantize(x), dequantize(self._weights(node, x)), inputs[2])
        else:
            others = map(self._held, node.operands[1:], given[1:])
            result = op(*map(dequantize, (x, *others)))
        if self._awaits_activation(node):
            return [result]
        if kernel.outputs:
            return [dequantize(Quantize(self.dtype, kernel.outputs[self.dtype])(result))]
        free = kernel.rescales or len(given) > 1
        return [dequantize((self._fitted(node.output) if free else quantizer_of(x))(result))]

    def _weights(self, node: Node[Any], x: Value) -> Value:
        weights, *bias = (np.asarray(value.data) for value in node.operands[1:])
        scale = quantizer_of(x).quantization.scale
        return symmetric_weights(
            weights,
            per_channel=self.target.integers.per_channel or not isinstance(node.op, ops.Dense),
            min_scale=min_scale(bias[0], scale, self.dtype) if bias else 0,
            moments=self.seen.moments.get((node, "x")),
        )

    def _clipped(self, node: Node[ops.Clip], x: Value) -> Value:
        """No kernel clips at any bounds, but the maximum and the minimum have kernels."""
        quantize = self._fitted(node.output)
        for bound, op in ((node.op.low, ops.maximum), (node.op.high, ops.minimum)):
            if math.isfinite(bound):
                x = op(dequantize(quantize(x)), dequantize(quantize(constant(bound, F32))))
        return dequantize(quantize(x))

    def _cell(self, node: Node[Any], o: ops.Operands[Value]) -> Sequence[Value]:
        x = self._held(node.input, o.x)
        if isinstance(node.op, ops.Lstm):
            h, c = (self._states[self._owner(node, name), name] for name in node.op.states)
        else:
            h = c = self._fitted(node.output)
        if node in self._integer_cells:
            results = cells.integer_lstm(node, replace(o, x=x), h, c, self.seen)
        else:
            narrow = int8_matrices(o, self.target.integers.per_channel)
            reals = node.op.on(replace(narrow, x=dequantize(x)))
            results = [quantize(each) for quantize, each in zip((h, h, c), reals)]
        return [dequantize(each) for each in results]

    def _held(self, old: Value, new: Value) -> Value:
        """`new` as an integer kernel reads it."""
        kept = stored(new)
        return kept if kept and kept.dtype == self.dtype else self._fitted(old)(new)

    def _awaits_activation(self, node: Node[Any]) -> bool:
        """Whether the node's kernel will apply the activation that follows it."""
        kernel, users = kernel_of(node.op, self.dtype), self.graph.users.get(node.output, [])
        alone = self.graph.uses[node.output] == 1 == len(users)
        return bool(kernel and kernel.activates and alone and users[0].op in _ACTIVATIONS)

    def _fitted(self, old: Value) -> Quantize:
        if old.data is not None:
            return Range.of(old.data).quantizer(self.dtype)
        needed = Range()
        for user in self.graph.users.get(old, []):
            needed |= self._needed_by(user)
        whole = old in self.graph.outputs or not needed.peak
        return (self.seen.range(old) if whole else self.seen.range(old) & needed).roomy(self.dtype)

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
