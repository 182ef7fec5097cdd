"""Write docs/support.md from the tables that drive conversion. A test keeps it current."""

import textwrap
from collections.abc import Iterable
from pathlib import Path

from lstmconv.formats.nnapi import importer as nnapi
from lstmconv.formats.nnapi import target as nnapi_target
from lstmconv.formats.onnx import target as onnx_target
from lstmconv.formats.onnx.reader import READERS
from lstmconv.formats.tflite import reader, target
from lstmconv.ops import Gru, Lstm, Rnn
from lstmconv.ops.recurrent.features import Feature
from lstmconv.passes.recurrent.adapt import ADAPTATIONS
from lstmconv.passes.target import Target

PAGE = Path(__file__).parents[1] / "docs" / "support.md"
TARGETS = {
    "ONNX": onnx_target.TARGET,
    **{f"`{k}`": v for k, v in target.TARGETS.items()},
    "NNAPI": nnapi_target.TARGET,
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

The four middle columns are TFLite's profiles. `lstmconv inspect` answers for one model.
"""


def table(heading: str, rows: dict[str, Iterable[str]]) -> str:
    lines = [[heading, *TARGETS], ["---"] * (len(TARGETS) + 1), *([k, *v] for k, v in rows.items())]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def lowered(target: Target) -> str:
    return "loop" if target.loops else "unrolled"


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
        listing("ONNX", READERS),
        listing("TFLite", reader.READERS),
        listing("NNAPI", nnapi.READERS),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
