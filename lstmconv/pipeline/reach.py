"""Says where a file runs, which options reach the other runtimes, and which make it faster."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, cast

from lstmconv.choices import ProfileName
from lstmconv.diagnostics import Diagnostics
from lstmconv.formats.catalog import TFLITE, Format
from lstmconv.formats.files import Source
from lstmconv.formats.options import ExportOptions
from lstmconv.formats.profile import Profile
from lstmconv.hints import Hint, Option, Together
from lstmconv.ir import Model, dims
from lstmconv.ops import Lstm, operands_of
from lstmconv.passes import advice
from lstmconv.passes.legalize.structure import changing_sizes
from lstmconv.passes.plan import INTEGERS, Plan
from lstmconv.pipeline.options import Options
from lstmconv.runtimes.catalog import LITERT

if TYPE_CHECKING:
    from lstmconv.formats.tflite.profile import TfliteProfile

_RUNTIMES: dict[ProfileName, str] = {
    "litert": "LiteRT Interpreter",
    "compiled": "LiteRT CompiledModel",
    "gpu": "LiteRT GPU accelerator",
    "web": "LiteRT.js",
    "micro": "TFLite Micro",
}
_SLOW_FROM = ((128, 1), (64, 8))
"""From each of these numbers of units and of rows on, the fused LSTM is the slower form."""


@dataclass(frozen=True, kw_only=True)
class RuntimeSupport:
    """Whether a TFLite file loads on one runtime."""

    runtime: str
    loads: bool | None
    """This is None if only the runtime itself can tell."""
    why: str = ""
    """This says what is in the way, or what to beware of if the file loads."""
    option: str | None = None
    """Converting with these options as well gives a file that is meant for this runtime."""


class Reach(NamedTuple):
    operators: tuple[str, ...] = ()
    runs_on: tuple[RuntimeSupport, ...] = ()


def reach(
    file: Source, format_: Format, model: Model, options: Options, written: Profile | None = None
) -> Reach:
    """`options` turned `model` into the file, for the profile `written` if that is known."""
    if not format_.is_read:
        return Reach()
    if format_ is not TFLITE:
        return Reach(tuple(sorted(set(format_.operator_names.in_file(file)))))
    from lstmconv.formats.tflite.decoder import decode
    from lstmconv.formats.tflite.loading import finding

    document, found = file.parsed(decode), []
    for name, runtime in _RUNTIMES.items():
        wanted = cast("TfliteProfile", TFLITE.profile(ExportOptions(profile=name)))
        loads, why = finding(document, wanted, cast("TfliteProfile | None", written))
        is_other = not written or name != options.export.profile
        can_help = why and is_other and not any(changing_sizes(model, wanted))
        option = Together(Option("profile", name), *_changes(model, options, wanted))
        hint = str(option) if can_help else None
        found.append(RuntimeSupport(runtime=runtime, loads=loads, why=why, option=hint))
    used = {op.name for graph in document.subgraphs for op in graph.operators}
    return Reach(tuple(sorted(used)), tuple(found))


def _changes(model: Model, options: Options, wanted: "TfliteProfile") -> Iterator[Option]:
    """Yield the further options without which a profile would refuse the model."""
    if not wanted.dynamic_shapes and isinstance(pinning := advice.pinning(model), Hint):
        yield from (part for part in pinning.parts if isinstance(part, Option))
    if options.state == "carry" and not wanted.hidden_state:
        yield Option("state", "explicit")
    if options.export.lstm == "fused":
        yield Option("lstm", "auto")
    ports = (*model.input_values, *model.output_values)
    types = {port.dtype for port in ports if port.type.quantization and not options.quantize}
    lacks_ports = wanted.port_types and not types <= set(wanted.port_types)
    if lacks_ports or (options.quantize == "float16" and not wanted.float16_weights):
        yield Option("quantize", "float32")
    if wanted.port_types and options.quantize in INTEGERS and not options.float_io:
        yield Option("float_io", True)


def note_faster_form(model: Model, plan: Plan, profile: Profile, diagnostics: Diagnostics) -> None:
    """LiteRT's fused LSTM has kernels of its own, which XNNPACK's dense layers overtake."""
    slow: dict[str, list[str]] = {}
    for node in model.graph.find(Lstm) if profile.runtime is LITERT else ():
        n, layer = node.op.extents(operands_of(node)), plan[node]
        is_large = any(
            dims.at_least(n.units, u) and (rows == 1 or dims.at_least(n.batch, rows))
            for u, rows in _SLOW_FROM
        )
        if is_large and (layer.form, layer.precision) == ("fused", "float32"):
            slow.setdefault("unrolled" if n.steps == 1 else "loop", []).append(layer.layer)
    for form, names in slow.items():
        text = (
            f"at the size of {', '.join(names)}, {Option('lstm', form)} is usually faster than "
            f"the fused operator; {Option('lstm', 'fastest')} times each form"
        )
        diagnostics.note("faster-form", text)
