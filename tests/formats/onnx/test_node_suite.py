"""ONNX's own test cases for each operator that lstmconv reads: on the executor, and converted."""

import functools
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import lstmconv
from lstmconv.formats.onnx.reader import READERS
from lstmconv.formats.onnx.tensors import DTYPES
from tests.support import LiteRt, OnnxRuntime, converted

DEFINED_AS_FUNCTIONS = {
    "AffineGrid", "Attention", "BlackmanWindow", "CenterCropPad", "GroupNormalization",
    "HammingWindow", "HannWindow", "MeanVarianceNormalization", "RotaryEmbedding", "Shrink",
}  # fmt: skip
OPERATORS = sorted(name for name in {*READERS, *DEFINED_AS_FUNCTIONS} if onnx.defs.has(name))
# A pattern for the names of cases, and why they are left out.
EXCLUSIONS = {
    "training_dropout|batchnorm_.*training": "training is refused",
    "tf_crop_and_resize": "resizing a region is refused",
    "maxpool_with_argmax": "the indices of a pool are refused",
    "linear_blocked|linear_.*_blocked": "scales for blocks are refused",
    "einsum_.*diagonal": "a diagonal is refused",
    "test_scan_sum": "opset 8's Scan is refused",
    "test_not_[234]d$": "opset 1 is refused",
    "averagepool_3d_dilations_large.*pad_is_1_ceil_mode_is_True": "onnxruntime differs too",
}
NOT_ON_LITERT = {
    "quantizelinear_uint16": "TFLite has no unsigned 16-bit quantization",
    "attention_local_window_gqa_rank4_mask": "its softmax is in float64",
    "log1p_special_values": "on some processors, LiteRT's logarithm of infinity is 88",
}


@functools.cache
def cases_by_operator():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    found = {}
    for case in cases:
        graph = case.model.graph
        plain = all(
            each.type.tensor_type.elem_type in DTYPES for each in (*graph.input, *graph.output)
        )
        kinds = {node.op_type for node in graph.node} - {"Constant"} or {"Constant"}
        if plain and len(kinds) == 1 and "_expanded" not in case.name:
            found.setdefault(kinds.pop(), []).append(case)
    return found


def as_array(value):
    return (
        onnx.numpy_helper.to_array(value)
        if isinstance(value, onnx.TensorProto)
        else np.asarray(value)
    )


def with_settings_fixed(case):
    """In a real model, the inputs that hold axes, shapes and scales are constants."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    model.ir_version = max(model.ir_version, 4)
    arrays = {info.name: as_array(a) for info, a in zip(model.graph.input, case.data_sets[0][0])}
    is_generator = re.search("Window|Mel|ConstantOfShape", model.graph.node[-1].op_type)
    for info in list(model.graph.input)[0 if is_generator else 1 :]:
        if arrays[info.name].ndim < 2:
            model.graph.initializer.append(
                onnx.numpy_helper.from_array(arrays.pop(info.name), info.name)
            )
            model.graph.input.remove(info)
    return model, arrays


def check(case, results):
    expected = list(map(as_array, case.data_sets[0][1]))
    for got, wanted in zip(results, expected, strict=True):
        assert np.shape(got) == wanted.shape
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(
                got, wanted, case.rtol, max(case.atol, 1e-5, np.finfo(wanted.dtype).eps)
            )
        else:
            np.testing.assert_array_equal(got, wanted)


def runs(case, folder):
    model, arrays = with_settings_fixed(case)
    yield "the executor", lambda: lstmconv.run(model, arrays).values()
    graph = case.model.graph
    if any(
        each.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE
        for each in (*graph.input, *graph.output)
    ):
        return  # the runtimes have few float64 kernels
    yield "ONNX", lambda: OnnxRuntime(converted(model, folder / "m.onnx"))(*arrays.values())
    if not re.search("|".join(NOT_ON_LITERT), case.name):
        yield "TFLite", lambda: LiteRt(converted(model, folder / "m.tflite"))(*arrays.values())


@pytest.mark.parametrize("operator", OPERATORS)
def test_operator(operator, thorough, tmp_path):
    faults, cases = [], cases_by_operator().get(operator, [])
    for case in cases[:: 1 if thorough else len(cases) // 10 + 1]:
        for name, run in () if re.search("|".join(EXCLUSIONS), case.name) else runs(case, tmp_path):
            try:
                check(case, run())
            except (AssertionError, lstmconv.Error) as error:
                faults.append(f"{case.name} on {name}: {' '.join(str(error).split())[:300]}")
    assert not faults, "\n".join(faults)


def test_each_exclusion_is_of_a_case_and_most_operators_have_cases():
    names = [case.name for name in OPERATORS for case in cases_by_operator().get(name, ())]
    assert [p for p in EXCLUSIONS | NOT_ON_LITERT if not any(re.search(p, n) for n in names)] == []
    assert len(cases_by_operator().keys() & set(OPERATORS)) > 0.9 * len(OPERATORS)
