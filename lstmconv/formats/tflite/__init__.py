"""TFLite in and out."""

from pathlib import Path

from lstmconv.errors import UnsupportedError
from lstmconv.formats.base import MICRO_PROFILES, ExportOptions, Source
from lstmconv.formats.reading import Reading
from lstmconv.formats.tflite import exporter, importer, profiles
from lstmconv.formats.tflite.encoder import encode
from lstmconv.formats.tflite.rules.quantized import with_quantized_operators
from lstmconv.ir import F16, F32, F64, I32, I64, Model
from lstmconv.passes.legalize import idioms
from lstmconv.passes.quantize import fuse_qdq
from lstmconv.passes.quantize.expansion import expand_unsupported
from lstmconv.passes.recurrent.placement import place_layers
from lstmconv.passes.retype import retype, uses_dtype
from lstmconv.passes.simplify import TIDY_RULES, blocks, simplify
from lstmconv.passes.target import Target


def read(source: Source, reading: Reading) -> Model:
    model = importer.read_model(source, reading)
    return model.with_graph(fuse_qdq(model.graph))


def target(options: ExportOptions) -> Target:
    return profiles.TARGETS[options.profile]


def legalize(model: Model, options: ExportOptions, notes: list[str]) -> Model:
    if uses_dtype(model, F64):
        raise UnsupportedError("TFLite does not compute in float64", hint="--quantize float32")
    model = retype(model, F16, F32, notes, "LiteRT computes no float16")
    if options.profile in MICRO_PROFILES:
        model = retype(model, I64, I32, notes, "TFLite Micro computes no int64")
    model = expand_unsupported(model, target(options), options.lstm, notes)
    if options.profile == "litert" and options.lstm in ("auto", "fused"):
        model = simplify(model, [*TIDY_RULES, profiles.batch_inside])
    model = place_layers(model, target(options), options.lstm, notes)
    model = simplify(model, [*TIDY_RULES, *profiles.rules(options.profile), blocks.stack_in_blocks])
    model = with_quantized_operators(model, options.profile, notes)
    model = simplify(model, [idioms.take_step_first])
    return simplify(idioms.find_splits(model, unstacks=True), [idioms.find_pick, idioms.find_stack])


def write(model: Model, path: Path, options: ExportOptions, notes: list[str]) -> None:
    document = exporter.build(model, options.profile, notes)
    with path.open("wb") as file:
        encode(document, file)
