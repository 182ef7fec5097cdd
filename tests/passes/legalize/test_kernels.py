"""The kernel tables are true: every op, in every element type, is run on each real runtime.

What a table lists must be written as it is. What it does not must be decomposed, unless
`gaps.py` says why it is refused.
"""

from dataclasses import replace

import numpy as np
import pytest

from lstmconv import ops
from lstmconv.errors import InvalidModelError, RuntimeCrashError, UnsupportedError
from lstmconv.executor import Executor
from lstmconv.formats.catalog import NNAPI, ONNX, TFLITE
from lstmconv.formats.options import ExportOptions
from lstmconv.ir import Graph, Model, OpTable, Port, Value, Variant
from lstmconv.ops.quantized import Quantized
from lstmconv.passes.kernels import ANY, ELEMENT_TYPES, element_type
from lstmconv.verification.models import ModelUnderTest
from lstmconv.verification.runner import Runner
from tests.passes.legalize.examples import EXAMPLES, Tensors
from tests.passes.legalize.gaps import REFUSED, known, matches
from tests.support import exported, imported, legalized, needs_micro

TARGETS = {
    "onnx": (ONNX, "litert"),
    "litert": (TFLITE, "litert"),
    "micro": (TFLITE, "micro"),
    "nnapi": (NNAPI, "litert"),
}
HIGH_RANK = 7
ALWAYS = "Clip*, Binary floor_div, Reduce prod, Unary rsqrt"
"""Only these examples reach some reading rules, so every commit runs them."""
CANNOT_BE_FED = {("micro", "uint16")}  # TFLite Micro's Python API has no such arrays
# Only some types are native in these forms, or the example is of the output's type.
PARTLY_NATIVE = {
    *ops.Slice.variants("strided reversed stepped windowed"),
    *(key for key in EXAMPLES if getattr(key, "op", None) is ops.Cast),
    ops.Quantize,
    *ops.TopK.variants("indices"),
    *ops.Clip.variants("relu1 rescaled"),
    *(
        key
        for key in EXAMPLES
        if getattr(key, "name", "") in ("off center", "three axes", "repeated")
    ),
    *Quantized.variants("qi8 qu8 qi16"),
}

# A file that a GPU might load has other forms of these.
ONLY_BESIDE_FUSED_LAYERS = {
    *ops.Binary.variants("pow"),
    *ops.Pad.variants("constant"),
    *ops.ScatterReduce.variants("prod max min"),
}


def name_of(key):
    return f"{key.op.__name__} {key.name}" if isinstance(key, Variant) else key.__name__


def example(key, type_, rank):
    """The model and its inputs, if the op takes this type at all."""
    tensors = Tensors(type_, rank)
    try:
        outputs = EXAMPLES[key](tensors)
    except InvalidModelError:
        return None
    outputs = (outputs,) if isinstance(outputs, Value) else tuple(outputs)
    ports = (
        [Port(f"{k}{n}") for n in range(len(v))] for k, v in zip("xy", (tensors.arrays, outputs))
    )
    model = Model(Graph(tuple(tensors.arrays), outputs), *map(tuple, ports))
    return model, list(tensors.arrays.values())


def fault_in(model, arrays, format_, profile, path):
    """How the written file departs from the model, or None."""
    exported(model, path, profile=profile)
    tested = ModelUnderTest(
        name=path.name, format=format_, path=path, model=imported(path), profile=profile
    )
    given = [np.asarray(a, v.dtype) for a, v in zip(arrays, tested.model.input_values)]
    runner = Runner.real(tested)
    try:
        (got,) = runner.run([{"calls": [given], "feedback": {}, "resets": 0}])
    except RuntimeCrashError as error:
        return str(error)
    if isinstance(got, str):
        return got
    expected = Executor(model)({port.name: a for port, a in zip(model.inputs, arrays)})
    for value, ours, theirs in zip(model.output_values, got[0], expected.values()):
        if value.type.quantization:
            steps = 2 if value.dtype.itemsize == 1 else 64  # 16-bit activations are interpolated
            close = np.abs(ours.astype(int) - theirs).max() <= steps
        elif value.type.is_float:
            bound = (
                2e-2 if "float16" in {v.dtype.name for v in (*model.input_values, value)} else 2e-5
            )
            close = np.allclose(ours, theirs, bound, bound)
        else:
            close = np.array_equal(ours.reshape(theirs.shape), theirs)
        if not close or ours.shape != (theirs.shape or ours.shape):
            return f"{ours.ravel()[:6]} in place of {theirs.ravel()[:6]}"
    return None


def written_types(model, target, kernel):
    """The element types in which legalization leaves this kernel to run."""
    nodes = legalized(model, target).graph.walk()
    pairs = ((node, getattr(node.op, "inner", None) or node.op) for node in nodes)
    return {element_type(node) for node, op in pairs if target.kernels.find(op) is kernel}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_micro] * (name == "micro")) for name in TARGETS]
)
@pytest.mark.parametrize(
    "key",
    [
        pytest.param(k, marks=[pytest.mark.sampled] * (not matches(name_of(k), ALWAYS)))
        for k in EXAMPLES
    ],
    ids=name_of,
)
def test_an_op_is_right_in_every_type_but_for_the_known_gaps(
    key, name, thorough, tmp_path, monkeypatch
):
    if name == "litert" and key in ONLY_BESIDE_FUSED_LAYERS:
        bare = replace(TFLITE.profile(ExportOptions()), accelerator=OpTable())
        monkeypatch.setattr("lstmconv.formats.tflite.target.profile", lambda options: bare)
    format_, profile = TARGETS[name]
    target = format_.profile(ExportOptions(profile=profile))
    kernel = target.kernels.get(key) or target.kernels.get(getattr(key, "op", key))
    limit = kernel.rank if kernel and kernel.rank else 4
    faults, tried, written = {}, set(), set()
    for short, type_ in ELEMENT_TYPES.items():
        if type_.dtype in target.substitutes or (name, type_.dtype.name) in CANNOT_BE_FED:
            continue
        beyond = (
            {limit + 1, HIGH_RANK} if short == "f32" or (thorough and short == "i32") else set()
        )
        for rank in dict.fromkeys([limit, *sorted(beyond), 2]):
            is_settled = (
                type_ in written or not kernel or not kernel.takes(type_) or kernel.types == ANY
            )
            if rank == 2 and not thorough and type_ in tried and is_settled:
                continue
            if made := example(key, type_, rank):
                tried.add(type_)
                case, place = (name_of(key), short, rank), f"{short} at rank {rank}"
                gap = known(REFUSED, name, *case)
                path = tmp_path / f"{short}{rank}{format_.suffix}"
                try:
                    fault = fault_in(*made, format_, profile, path)
                except UnsupportedError as error:
                    faults[place] = None if gap else f"refused: {error.problems[0].why}"
                    continue
                faults[place] = f"written, so this is no gap now: {gap.reason}" if gap else fault
                if kernel and kernel.types != ANY and type_ not in written:
                    written |= written_types(made[0], target, kernel)
    assert tried
    assert not any(faults.values()), "\n".join(f"{k}: {v}" for k, v in faults.items() if v)
    if kernel and kernel.types != ANY and key not in PARTLY_NATIVE:
        assert {str(type_) for type_ in tried - written if kernel.takes(type_)} == set()


@pytest.mark.parametrize("name", TARGETS)
def test_every_listed_op_has_an_example(name):
    format_, profile = TARGETS[name]
    kernels = format_.profile(ExportOptions(profile=profile)).kernels
    covered = {*EXAMPLES, *(key.op for key in EXAMPLES if isinstance(key, Variant))}
    missing = [key for key in kernels if key not in covered]
    assert all(isinstance(key, type) and ".ops." not in key.__module__ for key in missing)


@pytest.mark.parametrize("name", TARGETS)
def test_every_gap_names_examples_and_types_that_exist(name):
    for gap in REFUSED[name]:
        assert set(gap.types.split()) <= set(ELEMENT_TYPES)
        for pattern in filter(None, f"{gap.ops}, {gap.but}".split(", ")):
            assert any(matches(name_of(key), pattern) for key in EXAMPLES), pattern
