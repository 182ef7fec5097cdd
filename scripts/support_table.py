"""Write docs/support.md from the tables that drive conversion. A test keeps it current."""

import textwrap
from collections.abc import Collection, Iterable
from importlib import import_module
from pathlib import Path

from lstmconv.formats import catalog
from lstmconv.formats.catalog import FORMATS, Format
from lstmconv.formats.options import ExportOptions
from lstmconv.ir import Variant
from lstmconv.ops import Gru, Lstm, Rnn
from lstmconv.ops.recurrent.features import Feature
from lstmconv.passes.kernels import ANY, Kernel
from lstmconv.passes.recurrent.adapt import ADAPTATIONS
from lstmconv.passes.target import Target

PAGE = Path(__file__).parents[1] / "docs" / "support.md"
TARGETS = {
    f"`{profile}`" if each.profiles else each.title: each.profile(ExportOptions(profile=profile))
    for each in catalog.TARGETS
    for profile in each.profiles or ["litert"]
}
CONDITIONS = {
    Feature.LENGTHS: "the final cell state is not read",
    Feature.CELL_CLIP: "the cell cannot reach the clip (zero state, and no more steps than "
    "the clip), or there is one step",
    Feature.PROJECTION: "it has no bias or clip, and `h` starts at zero",
}
OPENING = """\
# What is supported

<!-- Written by scripts/support_table.py. -->

| Entry | Meaning |
| --- | --- |
| native | The target's operator supports it |
| fused | It is expressed in another exact way, and the layer stays on the target's operator |
| loop, unrolled | The layer is decomposed into ordinary operators, exactly |
| by size | It is unrolled or a loop, [as its size decides](forms.md#tflite-profiles) |

The columns in code font are TFLite's profiles. `lstmconv inspect` answers for one model.
"""
READERS = """\
ONNX functions are read too: a model's own, and those that the standard defines, such as
`Attention`, `GroupNormalization` and the windows. For any other operator, see
[the ways on](cli.md#unknown-operators)."""
KERNELS = """\
Each target runs these ops natively, up to the rank and the number of inputs given. A `q` marks a
quantized type. Anything else is decomposed exactly, or refused. `compiled` has the kernels of
`litert`, `web` those of `gpu`, and `ethos-u` those of `micro`. A GPU takes
[fewer forms](runtimes.md#compiledmodel-gpus-and-browsers) of them."""


def table(heading: str, rows: dict[str, Iterable[str]], columns: Collection[str] = TARGETS) -> str:
    lines = [[heading, *columns], ["---"] * (len(columns) + 1), *([k, *v] for k, v in rows.items())]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def lowered(target: Target) -> str:
    return "by size" if target.unrolling.steps > 1 else "loop" if target.loops else "unrolled"


def fate(feature: Feature, target: Target) -> str:
    if Lstm not in target.cells:
        return lowered(target)
    if feature in target.cells[Lstm]:
        return "native"
    if feature not in ADAPTATIONS or (
        feature == Feature.PROJECTION and not target.absorbs_projection
    ):
        return lowered(target)
    return f"fused\\* or {lowered(target)}" if feature in CONDITIONS else "fused"


def listing(title: str, names: Iterable[str]) -> str:
    text = ", ".join(f"`{name.removeprefix('CUSTOM:')}`" for name in sorted(names))
    return f"### {title}\n\n{textwrap.fill(text, 100)}"


def readers(format_: Format) -> Iterable[str]:
    import_module(f"lstmconv.formats.{format_.name}.rules")
    return import_module(f"lstmconv.formats.{format_.name}.reader").READERS


def kernel_table() -> str:
    """Profiles that share their kernels share a column, and so do ops that are listed alike."""
    tables = {id(t.kernels): (name, t.kernels) for name, t in reversed(TARGETS.items())}
    columns = dict(sorted(tables.values(), key=lambda each: list(TARGETS).index(each[0])))
    rows: dict[tuple[str, ...], list[str]] = {}
    keys = dict.fromkeys(key for kernels in columns.values() for key in kernels)
    for key in keys:
        kind = key.op if isinstance(key, Variant) else key
        is_whole = not any(isinstance(other, Variant) and other.op is key for other in keys)
        if kind.__module__.startswith("lstmconv.ops") and is_whole:
            cells = tuple(describe(k.get(key) or k.get(kind)) for k in columns.values())
            name = kind.__name__ + (f" {key.name}" if isinstance(key, Variant) else "")
            rows.setdefault(cells, []).append(name.removeprefix("Unary ").removeprefix("Binary "))
    return table("Op", {", ".join(names): cells for cells, names in rows.items()}, columns)


def describe(kernel: Kernel | None) -> str:
    if kernel is None:
        return ""
    limits = [f"rank {kernel.rank}"] * bool(kernel.rank) + [f"{kernel.operands} inputs"] * bool(
        kernel.operands
    )
    text = "; ".join(["any" if kernel.types == ANY else kernel.types, *limits])
    other = kernel.otherwise
    is_new = other and not other.when[len(kernel.when) :] and other.types not in kernel.types
    return f"{text}, or {describe(other)}" if is_new else text


def page() -> str:
    targets = TARGETS.values()
    abilities = {
        "Dynamic batch and length": lambda t: t.dynamic_shapes,
        "Branches on data": lambda t: t.branches,
        "Loops that end on data": lambda t: t.loops or t.whiles,
        "State kept between calls": lambda t: t.hidden_state,
    }
    layers = {
        op().label: ["native" if op in t.cells else lowered(t) for t in targets]
        for op in (Lstm, Gru, Rnn)
    }
    parts = [
        OPENING.rstrip(),
        "## Layers and models",
        table(
            "",
            layers
            | {
                k: ["yes" if has(t) else "refused" for t in targets] for k, has in abilities.items()
            },
        ),
        "## LSTM features",
        table("", {feature.value: [fate(feature, t) for t in targets] for feature in Feature}),
        "A reverse direction and an auxiliary input are native in a bidirectional operator.\n"
        "\\* The layer stays fused where:",
        "\n".join(f"- {feature.value}: {condition}." for feature, condition in CONDITIONS.items()),
        "## Operators that are read",
        READERS,
        *(listing(each.title, readers(each)) for each in FORMATS.values()),
        "## Element types that are written",
        KERNELS,
        kernel_table(),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
