"""A whole model as a TFLite document: its signature, its hidden state and its default sizes."""

from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import Any, cast

import numpy as np

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UnsupportedError
from lstmconv.formats.catalog import TFLITE, FileFacts
from lstmconv.formats.options import ExportOptions
from lstmconv.formats.tflite import delegates, metadata, rules, variables, versions  # noqa: F401 (importing the rules registers them)
from lstmconv.formats.tflite.c_array import write_c_array
from lstmconv.formats.tflite.document import Document, Signature
from lstmconv.formats.tflite.encoder import encode
from lstmconv.formats.tflite.micro.header import note_arena
from lstmconv.formats.tflite.output_sizes import size_outputs_first
from lstmconv.formats.tflite.profile import TfliteProfile
from lstmconv.formats.tflite.rules.control import resource_handle
from lstmconv.formats.tflite.rules.recurrent import initial_and_final_states
from lstmconv.formats.tflite.writer import Context, Writer
from lstmconv.formats.writing import checked_axes, output_names
from lstmconv.ir import I32, Model, Node, State, Value, constant
from lstmconv.ir.graph import ancestors
from lstmconv.passes import advice
from lstmconv.passes.axes.sizes import SizeSearch
from lstmconv.runtimes.catalog import MICRO


def write(
    models: Mapping[str, Model], path: Path, options: ExportOptions, diagnostics: Diagnostics
) -> FileFacts:
    entries, archived = metadata.carried(next(iter(models.values())), diagnostics)
    document, profile = Document(metadata=entries), cast(TfliteProfile, TFLITE.profile(options))
    for key, model in models.items():
        _add_signature(document, key, model, profile, diagnostics)
    if left := delegates.left_on_cpu(document, profile) or profile.left_by_npu(document):
        text = f"these operators stay on the CPU: {', '.join(left)}"
        diagnostics.note("partly-accelerated", text)
    is_micro = profile.runtime is MICRO
    oldest = versions.min_runtime_version(document)
    document.metadata.insert(0, metadata.runtime_entry(oldest))
    with BytesIO() if TFLITE.is_code(path) else path.open("wb") as file:
        encode(document, file)
        metadata.append_archive(file, archived)
        if isinstance(file, BytesIO):
            write_c_array(file.getvalue(), path, document if is_micro else None)
    if is_micro and not TFLITE.is_code(path):
        note_arena(path.read_bytes(), diagnostics)
    return FileFacts(min_runtime_version=oldest)


def _add_signature(
    document: Document, key: str, model: Model, profile: TfliteProfile, diagnostics: Diagnostics
) -> None:
    finals = [final for node in model.graph.walk() for _, final in initial_and_final_states(node)]
    # LiteRT prepares the graph at its default sizes before any resizing, so those must work.
    sizes, resizes_state = SizeSearch(model).smallest(), not all(v.type.is_static for v in finals)
    context = Context(
        profile, sizes, resizes_state, bool(profile.accelerator) and not finals, document
    )
    w = Writer(context, key if document.subgraphs else "main")
    states = dict(zip(model.states, model.state_values))
    if not all(before.type.is_static for before, _ in states.values()):
        raise UnsupportedError(
            "state that is kept inside needs a fixed shape", hint=advice.pinning(model)
        )
    resources = {
        state: ends for state, ends in states.items() if not _is_plain(model, state, *ends)
    }
    w.carried = {before for state, (before, _) in states.items() if state not in resources}
    w.begin(model.input_values, [*model.output_values, *(after for _, after in resources.values())])
    for before in (before for before, _ in states.values() if before in w.carried):
        w.refs[before] = w.tensor(before.type, "state", is_variable=True)
    handles = _open_resources(w, resources, model.graph.users)
    # Compact weights are expanded on demand, as a hybrid operator reads them as they are stored.
    w.write_nodes(ancestors(model.graph.outputs, ops.is_constant))
    for handle, (_, after) in zip(handles, resources.values()):
        w.emit("ASSIGN_VARIABLE", [handle, after], [])
    w.end(model.output_values)
    for value, axis in checked_axes(model.graph):
        # A split fails unless its parts add up to the axis.
        parts = [w.vector([value.shape[axis]]), constant(axis, I32)]
        whole = ops.cast(value, I32) if value.dtype.name in ("bool", "uint16") else value
        w.emit("SPLIT_V", [whole, *parts], [Value(whole.type)], NumSplits=1)
    if context.problems:
        raise UnsupportedError.of(context.problems)
    if context.is_compiled:
        size_outputs_first(w, model, diagnostics)
    if profile.guards_resizing and model.symbols:
        delegates.guard_resizing(w)
    for each in context.writers:
        _finish(each)
    document.signatures[key] = _named_ports(w, model, diagnostics)


def _finish(w: Writer) -> None:
    if w.dynamic_variables:
        variables.allocate_variables_first(w, w.dynamic_variables)
    for operator in w.graph.operators:
        operator.version = max(operator.version, versions.version(w.graph, operator))


def _is_plain(model: Model, state: State, before: Value, after: Value) -> bool:
    """Say whether the state can live in its operator's variable, which starts as zeros."""
    users = model.graph.users.get(before, [])
    own = model.graph.uses[before] == len(users) == 1 and (
        before,
        after,
    ) in initial_and_final_states(users[0])
    return own and ops.is_zero(constant(state.initial, q=before.type.quantization))


def _open_resources(
    w: Writer, resources: dict[State, tuple[Value, Value]], users: dict[Value, list[Node[Any]]]
) -> list[int]:
    if not resources:
        return []
    first_call = Writer(w.context, "initialize")
    w.emit("CALL_ONCE", [], [], InitSubgraphIndex=first_call.number)
    handles = []
    for number, (state, (before, _)) in enumerate(resources.items()):
        name, type_ = f"{state.name}_{first_call.number}_{number}", before.type
        initial = constant(np.broadcast_to(state.initial, type_.static_shape), q=type_.quantization)
        first_call.emit("ASSIGN_VARIABLE", [resource_handle(first_call, name), initial], [])
        handles.append(resource_handle(w, name))
        w.emit("READ_VARIABLE", [handles[-1]], [before])
        if any(node.inputs.count(before) > 1 for node in users.get(before, [])):
            w.emit("CAST", [before], [before])  # XNNPACK crashes on a variable read twice at once
    return handles


def _named_ports(w: Writer, model: Model, diagnostics: Diagnostics) -> Signature:
    graph = w.graph
    inputs = list(zip((port.name for port in model.inputs), graph.inputs))
    outputs = list(zip(output_names(model, diagnostics), graph.outputs))
    for port, (name, index) in zip(model.inputs + model.outputs, inputs + outputs):
        graph.tensors[index].name = port.alias or name
    return Signature(w.number, inputs, outputs)
