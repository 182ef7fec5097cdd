"""How the states of cells are quantized."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

from lstmconv import ops
from lstmconv.ir import I16, DType, Graph, Node, Value
from lstmconv.ops import Quantize
from lstmconv.ops.recurrent.features import Feature, features
from lstmconv.passes.plan import Plan
from lstmconv.passes.quantize import cells
from lstmconv.passes.quantize.calibration import Statistics
from lstmconv.passes.quantize.scales import HEADROOM, Range
from lstmconv.passes.target import Target


def readers(graph: Graph, values: Sequence[Value]) -> Iterator[Node[Any]]:
    """Yield the nodes that read these values, at once or after they were moved."""
    pending, seen = list(values), set()
    for user in (user for value in pending for user in graph.users.get(value, [])):
        if user not in seen:
            seen.add(user)
            pending += user.outputs if user.op.moves_only else ()
            yield user


def owner(graph: Graph, node: Node[Any], name: str) -> Hashable:
    """Cells share a state's scale if they start from one input, hand it on or are joined."""
    start: Value | None = getattr(ops.operands_of(node), name)
    while start and start.producer and start.producer.op.moves_only:
        start = start.producer.input
    if start in graph.inputs:
        return start
    earlier = start and start.made_by(ops.Recurrent)
    if earlier and start is dict(zip(earlier.op.states, earlier.outputs[1:])).get(name):
        return owner(graph, earlier, name)
    ends = node.outputs[:2] if name == "h" else node.outputs[2:]
    return next((user for user in readers(graph, ends) if isinstance(user.op, ops.Concat)), node)


def state_quantizers(
    graph: Graph,
    seen: Statistics,
    target: Target,
    plan: Plan,
    dtypes: Mapping[Node[Any], DType],
    pinned: Mapping[Value, Quantize],
    ports: Collection[Value],
) -> dict[tuple[Hashable, str, DType], Quantize]:
    """Choose a quantization for each state, by its owner, its name and its layer's type.

    The name "y" stands for the sequence of outputs, which may have fewer bits than h. The quantized
    inputs are `ports`, and one of those may hold more than the state of its cells.
    """

    def quantizer(shared_by: Hashable, name: str, dtype: DType, nodes: list[Node[Any]]) -> Quantize:
        range_, is_hidden = Range(), name != "c"
        is_wide = all(cells.is_16x8(node, target, plan) for node in nodes)
        for node in nodes:
            start = getattr(ops.operands_of(node), "h" if is_hidden else "c")
            range_ |= seen.ranges[node.output if is_hidden else (node, "c")]
            range_ |= seen.range(start) if start else Range()
        if is_hidden:
            projects = any(ops.operands_of(node).projection for node in nodes)
            if is_wide and (name == "h" or dtype == I16):
                return (range_ * HEADROOM if projects else range_ | Range(-1, 1)).binary_quantizer()
            # The kernels clip around the stored 0, and Android's, which needs layer norm, has none.
            if target.integers.symmetric_output or any(
                features(node) & {Feature.PROJECTION_CLIP, Feature.LAYER_NORM} for node in nodes
            ):
                range_ = range_.symmetric
            elif (given := pinned.get(nodes[0].output)) and range_.fits(given):
                return given
            return cells.hidden_quantizer(range_, dtype, not projects and range_.peak <= 1)
        limits = [cells.cell_limit(node, seen) for node in nodes]
        if saturates := min(limits) < math.inf:
            peaks = (HEADROOM * seen.ranges[node, "c"].peak for node in nodes)
            range_ = Range(0, max(map(min, limits, peaks)) / HEADROOM).symmetric
        elif shared_by in ports:
            range_ |= seen.ranges[shared_by]
        if any(cells.is_fused(n, plan) and not cells.is_16x8(n, target, plan) for n in nodes):
            clips = [node.op.cell_clip or math.inf for node in nodes]
            return cells.cell_quantizer(range_, max(*clips, range_.peak))
        if is_wide:
            return (range_ * HEADROOM).binary_quantizer()
        is_unrolled = all(plan.in_integers(n) and not cells.is_loop(n, target, plan) for n in nodes)
        dtype = I16 if target.integers.int16 and not is_unrolled else dtype
        return (range_ * HEADROOM).quantizer(dtype) if saturates else range_.with_headroom(dtype)

    layers: dict[tuple[Hashable, str, DType], list[Node[Any]]] = defaultdict(list)
    for node in graph.nodes:
        for name in node.op.states if isinstance(node.op, ops.Recurrent) and node in dtypes else ():
            layers[owner(graph, node, name), name, dtypes[node]].append(node)
    layers |= {
        (by, "y", dtype): nodes for (by, name, dtype), nodes in layers.items() if name == "h"
    }
    return {key: quantizer(*key, nodes) for key, nodes in layers.items()}
