"""What verification cannot show of a GPU: that this machine has none, and what float16 costs."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import Error
from lstmconv.executor import Executor
from lstmconv.formats.profile import Profile
from lstmconv.ir import F16, F32, Graph, Inputs, Model, Node, Value, replay, transform
from lstmconv.passes.plan import INTEGERS
from lstmconv.passes.recurrent import lower
from lstmconv.pipeline.adapting import Reference
from lstmconv.pipeline.timing import sample_call
from lstmconv.runtimes.catalog import GPU


def note_device(profile: Profile, model: Model, diagnostics: Diagnostics) -> None:
    if profile.runtime is GPU and (used := profile.runtime_for(model)) is not GPU:
        text = f"{GPU} finds no device on this machine, so the file is checked on {used}'s CPU"
        diagnostics.note("gpu-missing", text)


def note_float16_cost(reference: Reference, profile: Profile, diagnostics: Diagnostics) -> None:
    """Rounding each weight and result gives the least cost, as a GPU may round its sums too."""
    if profile.runtime is not GPU or reference.options.quantize in INTEGERS:
        return
    model = reference.model
    with suppress(Error), np.errstate(all="ignore"):  # verification says why a model cannot run
        arrays = sample_call(reference, Diagnostics())
        feeds = {port.name: array for port, array in zip(model.inputs, arrays)}
        exact, rounded = Executor(model)(feeds), Executor(_in_float16(model))(feeds)
        shares = {name: _share(exact[name], rounded[name]) for name in exact}
        name = max(shares, key=shares.__getitem__)
        cost = f"moves {name!r} by about {100 * shares[name]:.2g}% of its largest value"
        inputs = "made-up" if reference.options.inputs is None else "your"
        text = (
            f"a GPU computes in float16 unless it is told otherwise; on {inputs} inputs, that "
            + (cost if np.isfinite(shares[name]) else f"overflows in {name!r}")
        )
        diagnostics.note("float16-cost", text)


def _share(exact: Any, rounded: Any) -> float:
    """Return the largest error as a share of the largest value."""
    finite = np.isfinite(exact)
    exact, rounded = exact[finite].astype(float), rounded[finite].astype(float)
    error = np.nan_to_num(np.abs(rounded - exact), nan=np.inf, posinf=np.inf).max(initial=0)
    return float(error / (np.abs(exact).max(initial=0) or 1))


def _in_float16(model: Model) -> Model:
    def in_steps(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        return (
            lower.as_loop(node.op, node.op.name(inputs)) if type(node.op) in lower.CELLS else None
        )

    def rounded(x: Value) -> Value:
        return ops.cast(ops.cast(x, F16), F32) if x.dtype == F32 else x

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        if node.op.graphs or node.op.symbols or node.output.dtype != F32:
            return None
        return [*map(rounded, node.op.apply(*inputs))]

    graph = transform(model.graph, in_steps)
    outputs = replay(graph, [*map(rounded, graph.inputs)], visit=visit, constants=rounded)
    return model.with_graph(Graph(graph.inputs, outputs))
