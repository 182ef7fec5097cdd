"""The files to try. Each is a name, and a function that writes it to a path."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

import lstmconv
from lstmconv import ops
from lstmconv.ir import Array, Graph, Model, Port, Quantization, constant
from lstmconv.passes.kernels import ELEMENT_TYPES
from lstmconv.verification.inputs.probes import InputGenerator, ProbeSpec
from tests.passes.legalize.examples import EXAMPLES, Tensors
from tests.passes.legalize.test_kernels import example, name_of
from tests.support import FIXTURES, exported, loaded

Calls = list[list[Array]]
Written = tuple[Sequence[str], Calls | None]
"""The notes, and the inputs to use, unless any will do."""
Entry = tuple[str, Callable[[Path], Written]]

_CALIBRATED = ("int8", "int16x8")
_OPTIONS: list[dict[str, object]] = [
    {},
    *({"lstm": form} for form in ("loop", "unrolled")),
    *({"state": mode} for mode in ("explicit", "carry")),
    {"state": "explicit", "lstm": "loop"},
    {"stream": 2},
    {"stream": 2, "state": "carry"},
    *({"quantize": each} for each in ("float16", "dynamic", *_CALIBRATED)),
    *({"quantize": each, "lstm": "loop"} for each in ("dynamic", "int8")),
    {"quantize": "int8", "state": "carry"},
    {"quantize": "int16x8", "float_io": True, "state": "explicit"},
]
_FEATURES = [
    *("cifg", "peephole", "projection", "layer-norm", "no-bias", "lengths", "cell-clip"),
    *("gate-clip", "reverse", "batch-major", "state-outputs", "h-input"),
]
# The Python API of 2.14 has no uint16 arrays.
_TYPES_BY_RANK = {
    2: ("f32",),
    3: ("f32", "f16", "bool", "i8", "u8", "i16", "i32", "i64", "qi8", "qu8", "qi16"),
    5: ("f32", "i32", "qi8", "qi16"),
    6: ("f32",),
}


def models(sources: Iterable[Path] = ()) -> Iterator[Entry]:
    """Whole models, in each form, state mode and precision."""
    fixtures = sorted([*FIXTURES.glob("*.onnx"), *FIXTURES.glob("*.tflite")])
    for source, options in itertools.product(sources or fixtures, _OPTIONS):
        listed = "".join(f" {key}={value}" for key, value in options.items())
        yield f"{source.parent.name}/{source.name}{listed}", partial(_convert, source, options)


def _convert(source: Path, options: dict[str, object], path: Path) -> Written:
    if options.get("quantize") in _CALIBRATED:
        model = loaded(source)
        calls = InputGenerator(model).make(ProbeSpec("calibration", calls=16)).calls
        samples = {port.name: np.stack(each) for port, each in zip(model.inputs, zip(*calls))}
        options = options | {"calibration": samples}
    return lstmconv.convert(source, path, verify=False, **options).notes, None


def layers() -> Iterator[Entry]:
    """One layer with each optional input, in each precision and as a loop."""
    choices = [{}, {"lstm": "loop"}, *({"quantize": each} for each in ("dynamic", *_CALIBRATED))]
    kinds = ("sequence", "bidirectional")
    for kind, feature, options in itertools.product(kinds, _FEATURES, choices):
        yield " ".join([kind, feature, *options.values()]), partial(_layer, kind, feature, options)


def _layer(kind: str, feature: str, options: dict[str, object], path: Path) -> Written:
    source = path.with_name("source.tflite")
    lstmconv.make(source, kind=kind, features=[feature], verify=False)
    return _convert(source, options, path)


def operators() -> Iterator[Entry]:
    """Every op in every element type and at several ranks, and the products with channel scales."""
    for key, (short, type_), rank in itertools.product(
        EXAMPLES, ELEMENT_TYPES.items(), _TYPES_BY_RANK
    ):
        if short in _TYPES_BY_RANK[rank] and (made := example(key, type_, rank)):
            yield f"{name_of(key)} {short} rank {rank}", partial(_export, *made)
    for short, rank, bias in itertools.product(("qi8", "qi16"), _TYPES_BY_RANK, (False, True)):
        name = f"Dense by channel {short} rank {rank}{' with bias' * bias}"
        yield name, partial(_export, *_dense_by_channel(short, rank, bias))


def _dense_by_channel(short: str, rank: int, biased: bool) -> tuple[Model, list[Array]]:
    t = Tensors(ELEMENT_TYPES[short], rank)
    q = Quantization.of(np.array([1, 2, 3]) / 400, 0, 0)
    weights = ops.dequantize(constant(t.rng.integers(-127, 128, (3, 4)), "int8", q))
    bias = constant([1, -2, 3], "float32") if biased else None
    y = ops.dense(ops.dequantize(t.small()), weights, bias)
    graph = Graph(tuple(t.arrays), (ops.Quantize(t.type.dtype, t.quantization(16))(y),))
    return Model(graph, (Port("x"),), (Port("y"),)), list(t.arrays.values())


def _export(model: Model, arrays: list[Array], path: Path) -> Written:
    return exported(model, path), [arrays]
