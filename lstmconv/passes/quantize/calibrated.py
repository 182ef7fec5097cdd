"""A float model that has been calibrated once, and can be quantized to any mix of precisions."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import Problem, UnsupportedError
from lstmconv.hints import Hint, Option
from lstmconv.ir import I16, DType, Graph, Model, Node
from lstmconv.ops.quantized import Gru16x8
from lstmconv.passes.float_flow import FloatFlow
from lstmconv.passes.naming import INPUTS, assign_layers
from lstmconv.passes.plan import INTEGERS, Plan
from lstmconv.passes.quantize import cells, floats, ports
from lstmconv.passes.quantize.calibration import Feed, Statistics
from lstmconv.passes.quantize.integer import Quantizer, QuantizerContext
from lstmconv.passes.target import Target


class Calibrated:
    def __init__(
        self,
        model: Model,
        target: Target,
        plan: Plan,
        runs: Sequence[Sequence[Feed]],
        float_io: bool,
        diagnostics: Diagnostics,
    ) -> None:
        """A later plan may raise the precisions of this one."""
        plan.raise_if_refused()
        self.model = model = cells.prepared(model, target, plan)
        self._target, self._float_io = target, float_io
        self._layers = assign_layers(model.graph)
        self._unrounded, rounding = FloatFlow(model.graph).unrounded(float_io)
        if rounding := [n for n in rounding if plan.precisions.get(self._layers[n]) in INTEGERS]:
            why = (
                "an integer holds no NaN or infinity, and the model tests for one behind this layer"
            )
            unused = Option("calibration"), Option("float_io")
            hint = Hint("{}, without {} and {}", Option("quantize", "dynamic"), *unused)
            raise UnsupportedError.of([Problem(why, rounding[0].place, hint)])
        for port, value in zip(model.inputs, model.input_values):
            is_tested = value in self._unrounded
            samples = [feed[port.name] for run in runs for feed in run if port.name in feed]
            dtype = INTEGERS.get(plan.precisions.get(INPUTS, ""), I16)
            use = floats.why_float_input(model.graph, value, samples, dtype)
            if use := "tests it for NaN or infinity" if is_tested else use:
                self._unrounded.add(value)
                if not float_io:
                    text = f"input {port.name!r} stays float32, as the model {use}"
                    diagnostics.note("float-fallback", text)
        self._has_loops = target.integers.other_cells == "loop"
        self.seen = Statistics(model, runs, self._has_loops, Gru16x8 in target.cells)
        self._lowered = cache(self._lowered_cell)

    def quantized(self, plan: Plan) -> Model:
        """Quantize the layers that have integer precisions. The others stay in float32."""
        model, graph, precisions = self.model, self.model.graph, plan.precisions
        types = ports.input_types(model, self._layers, precisions, self._float_io)
        types = {value: dtype for value, dtype in types.items() if value not in self._unrounded}
        dtypes = {
            node: INTEGERS[precisions[layer]]
            for node, layer in self._layers.items()
            if precisions.get(layer) in INTEGERS
        }
        kept = floats.float_nodes(graph, dtypes, set(graph.inputs) - types.keys())
        kept.update(node for node in dtypes if not self._unrounded.isdisjoint(node.outputs))
        for loop in graph.find(ops.Loop):
            read = (value for node in loop.op.body.walk() for value in node.operands)
            if not (self._has_loops and self._unrounded.isdisjoint(read)):
                kept.update(loop.op.body.walk())
        dtypes = {node: dtype for node, dtype in dtypes.items() if node not in kept}
        trained = frozenset(node.op for node in graph.find(ops.Quantize))
        context = QuantizerContext(self.seen, self._target, plan, self._lowered, trained, types)
        return ports.quantized(model, Quantizer(graph, dtypes, context), self._layers)

    def _lowered_cell(self, node: Node[Any], as_loop: bool, dtype: DType, limit: float) -> Graph:
        graph = cells.lowered(node, as_loop, dtype, limit)
        self.seen.add_lowered(node, graph)
        return graph
