"""A whole TFLite file as a model: which graph, under which names, with what state."""

from collections.abc import Sequence
from dataclasses import replace

from lstmconv import ops
from lstmconv.errors import UsageError, located, require
from lstmconv.formats.files import Source
from lstmconv.formats.reading import Reading
from lstmconv.formats.tflite import rules  # noqa: F401 (importing the rules registers them)
from lstmconv.formats.tflite.decoder import decode
from lstmconv.formats.tflite.document import DEFAULT_SIGNATURE, Document, Signature, Subgraph
from lstmconv.formats.tflite.reader import Context, Scope, tensor_type
from lstmconv.hints import Hint, Option
from lstmconv.ir import Graph, Model, Port, Symbol, TensorType, Value, constant, replay
from lstmconv.passes.quantize.fusion import fuse_qdq

_ROUTINE_METADATA = {"min_runtime_version", "CONVERSION_METADATA", "keep_stablehlo_constant"}
_ZIP_END, _ZIP_END_REACH = b"PK\x05\x06", 1024


def read(source: Source, reading: Reading) -> Model:
    document = decode(source.data)
    signature = _choose_signature(document, reading)
    _note_metadata(source, document, reading)
    graph = document.subgraphs[signature.subgraph]
    require(graph.outputs, "the graph has no outputs")
    require(len(set(graph.inputs)) == len(graph.inputs), "a tensor is listed twice as an input")
    ports = _ports(graph, graph.inputs, signature.inputs, "input")
    types = [tensor_type(graph.tensors[index]) for index in graph.inputs]
    types = [_named_after(port, type_) for port, type_ in zip(ports, types)]
    scope = Scope(Context(document, reading), graph)
    scope.run(reading.inputs(list(zip(ports, types))))
    with located("the graph's outputs"):
        values = [scope.values[k] if k in scope.values else scope.value(k) for k in graph.outputs]
    outputs = list(zip(_ports(graph, graph.outputs, signature.outputs, "output"), values))
    variables = scope.context.variables.values()
    states = [(each.state, each.before, each.now) for each in variables if each.state]
    model = _without_constant_states(reading.model(outputs, states))
    return model.with_graph(fuse_qdq(model.graph))


def _choose_signature(document: Document, reading: Reading) -> Signature:
    signatures, chosen = document.signatures, reading.options.signature
    listed = ", ".join(map(repr, signatures))
    if chosen is None and len(signatures) > 1:
        if DEFAULT_SIGNATURE not in signatures:
            raise UsageError(
                "the file has several signatures",
                hint=Hint(
                    "{}, or another of {}", Option("signature", next(iter(signatures))), listed
                ),
            )
        chosen = DEFAULT_SIGNATURE
        reading.diagnostics.note(
            "signature-chosen",
            f"of the signatures {listed}, {chosen!r} is read; {Option('signature')} chooses",
        )
    if chosen is None:
        return next(iter(signatures.values()), Signature(0, [], []))
    if chosen not in signatures:
        hint = f"one of {listed}" if signatures else Hint("leave {} out", Option("signature"))
        raise UsageError(f"the file has no signature {chosen!r}", hint=hint)
    return signatures[chosen]


def _note_metadata(source: Source, document: Document, reading: Reading) -> None:
    lost = [
        f"the metadata entry {name!r}"
        for name in document.metadata
        if name not in _ROUTINE_METADATA
    ]
    if _ZIP_END in bytes(source.data[-_ZIP_END_REACH:]):
        lost.append("the appended archive of associated files, such as labels")
    if lost:
        reading.diagnostics.note("metadata-dropped", f"not carried over: {'; '.join(lost)}")


def _ports(
    graph: Subgraph, indexes: Sequence[int], named: list[tuple[str, int]], kind: str
) -> list[Port]:
    """Signature names are preferred. Names that are empty or repeated are made distinct."""
    ports: dict[str, Port] = {}
    pending: dict[int, list[str]] = {}
    for name, index in named:
        pending.setdefault(index, []).append(name)
    for position, index in enumerate(indexes):
        own = graph.tensors[index].name
        name = (pending[index].pop(0) if pending.get(index) else own) or f"{kind}_{position}"
        while name in ports:
            name += f"_{position}"
        ports[name] = Port(name, own if own != name else "")
    return list(ports.values())


def _named_after(port: Port, type_: TensorType) -> TensorType:
    shape = (
        d if isinstance(d, int) else Symbol(f"{port.name}_{a}").dim
        for a, d in enumerate(type_.shape)
    )
    return type_.with_shape(shape)


def _without_constant_states(model: Model) -> Model:
    """A variable that no call changes, such as a weight, is a constant."""
    ends = dict(zip(model.states, model.state_values))
    moving = {
        state: (before, after) for state, (before, after) in ends.items() if before is not after
    }
    if len(moving) == len(ends):
        return model
    starts: list[Value] = [
        before
        if state in moving
        else ops.broadcast(constant(state.initial, q=before.type.quantization), before.shape)
        for state, (before, _) in ends.items()
    ]
    kept = Graph(
        model.graph.inputs, (*model.output_values, *(after for _, after in moving.values()))
    )
    inputs = (*model.input_values, *(before for before, _ in moving.values()))
    graph = Graph(inputs, replay(kept, [*model.input_values, *starts]))
    return replace(model, graph=graph, states=tuple(moving))
