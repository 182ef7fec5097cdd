"""Tell from a file's contents, and from each profile's record, which runtimes load it."""

from collections.abc import Iterator
from typing import NamedTuple

from lstmconv.formats.tflite import delegates
from lstmconv.formats.tflite.document import DTYPES, Document, Operator, Subgraph, Tensor
from lstmconv.formats.tflite.operators import has_dynamic_output
from lstmconv.formats.tflite.profile import TfliteProfile
from lstmconv.runtimes.catalog import MICRO


class Finding(NamedTuple):
    loads: bool | None
    """This is None if only the runtime itself can tell."""
    why: str


def finding(document: Document, wanted: TfliteProfile, written: TfliteProfile | None) -> Finding:
    """Judge a file for the runtime of `wanted`. It was made for `written`, if that is known."""
    found = [*_findings(document, wanted, written), Finding(True, "")]
    return min(found, key=lambda each: (False, None, True).index(each.loads))


def _findings(
    document: Document, wanted: TfliteProfile, written: TfliteProfile | None
) -> Iterator[Finding]:
    graphs, is_micro = document.subgraphs, wanted.runtime is MICRO
    entries = [graphs[each.subgraph] for each in document.signatures.values()] or graphs[:1]
    ports = [g.tensors[k] for g in entries for k in (*g.inputs, *g.outputs)]
    operators = [(graph, op) for graph in graphs for op in graph.operators]
    is_dynamic = any(-1 in g.tensors[k].signature for g in entries for k in g.inputs)
    if not wanted.cells and any(each.is_variable for g in graphs for each in g.tensors):
        yield Finding(False, "it takes no variable tensors, which fused recurrent operators have")
    if not is_micro and any(_is_16x8_lstm(*each) for each in operators):
        yield Finding(False, "it has no 16x8 LSTM operator")
    if wanted.port_types and (types := _other_types(ports, wanted)):
        yield Finding(False, f"it passes no {types}")
    if is_dynamic and not wanted.dynamic_shapes:
        yield Finding(None, "it needs fixed sizes, and an input is dynamic")
    if custom := sorted({op.name for _, op in operators if op.name.startswith("CUSTOM")}):
        yield Finding(None, f"it must be given {', '.join(custom)}")
    if is_micro and not (written and written.runtime is MICRO):
        yield Finding(None, "it has few kernels, which the file may not keep to")
    if not wanted.gpu_operators:
        return
    if sized := sorted({op.name for graph, op in operators if _sizes_late(graph, op)}):
        yield Finding(None, f"it may refuse sizes that {', '.join(sized)} gives at run time")
    if not (written and written.accelerator):
        yield Finding(True, "its GPU kernels miscompute some forms, which the file may have")
    if left := delegates.left_on_cpu(document, wanted):
        yield Finding(True, f"it leaves {', '.join(left)} to the CPU")


def _is_16x8_lstm(graph: Subgraph, op: Operator) -> bool:
    return "LSTM" in op.name and any(graph.tensors[k].type == "INT16" for k in op.inputs[:1])


def _other_types(ports: list[Tensor], profile: TfliteProfile) -> str:
    taken = {name for name, dtype in DTYPES.items() if dtype in (profile.port_types or ())}
    return " or ".join(sorted({each.type.lower() for each in ports if each.type not in taken}))


def _sizes_late(graph: Subgraph, op: Operator) -> bool:
    return not op.subgraphs and has_dynamic_output(graph, op)
