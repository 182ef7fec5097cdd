"""Trying each kind of recovery on a graph, and on the graphs nested in it."""

from typing import Any

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.ir import Graph, Model, Node, replay
from lstmconv.ir.graph import stamp
from lstmconv.passes.naming import name_layers, with_layer_names
from lstmconv.passes.recover.coupling import couple_gates
from lstmconv.passes.recover.loops import fuse_loop
from lstmconv.passes.recover.projections import share_projections
from lstmconv.passes.recover.substitution import Fusion, substitute
from lstmconv.passes.recover.unrolled import fuse_unrolled
from lstmconv.passes.recover.vectorize import restack
from lstmconv.passes.simplify import simplify


def recover(model: Model, diagnostics: Diagnostics) -> Model:
    """Replace each cell of a simplified model by a recurrent op, and name all the layers."""
    found = Diagnostics()
    graph = restack(_recover(model.graph, found, singles=True))
    model = model if graph is model.graph else simplify(model.with_graph(graph))
    name_layers(model.graph)
    diagnostics.extend(with_layer_names(found, model.graph))
    return model


def _recover(graph: Graph, diagnostics: Diagnostics, singles: bool) -> Graph:
    found = (
        _fuse_nested(n, graph, singles) if n.op.graphs else couple_gates(n) for n in graph.nodes
    )
    if fusions := [fusion for fusion in found if fusion]:
        result = substitute(graph, fusions)
        assert isinstance(result, Graph)
        graph = result
        diagnostics.extend(note for fusion in fusions for note in fusion.notes)
    shared = share_projections(graph)
    fused = fuse_unrolled(shared, diagnostics, singles)
    return graph if fused is shared else fused


def _fuse_nested(node: Node[Any], graph: Graph, singles: bool) -> Fusion | None:
    """Recover a loop that is a recurrent layer, or else the layers inside a loop or a branch."""
    is_loop = isinstance(node.op, ops.Loop)
    if is_loop and (fusion := fuse_loop(node, graph)):
        return fusion
    found = Diagnostics()
    bodies = {body: _recover(body, found, singles and not is_loop) for body in node.op.graphs}
    if not found.texts:
        return None
    results = node.op.retrace(node.inputs, lambda body, inputs: replay(bodies[body], inputs))
    stamp(results, node.origin)
    loop = results[0].made_by(ops.Loop) if is_loop else None
    if loop and loop.outputs == results and (fusion := fuse_loop(loop, graph)):
        # Each trip took a block of steps, which have just become a layer.
        return Fusion(dict(zip(node.outputs, fusion.replaced.values())), fusion.notes)
    return Fusion(dict(zip(node.outputs, results)), [*found])
