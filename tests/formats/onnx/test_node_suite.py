"""ONNX's own test cases for each operator that lstmconv reads: on the executor, and converted."""

import functools
import re
import warnings
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import lstmconv
import lstmconv.formats.onnx.rules
from lstmconv.formats.onnx.reader import READERS
from lstmconv.formats.onnx.tensors import DTYPES
from tests.support import LiteRt, OnnxRuntime, converted

DEFINED_AS_FUNCTIONS = {
    "AffineGrid", "Attention", "BlackmanWindow", "CenterCropPad", "GroupNormalization",
    "HammingWindow", "HannWindow", "MeanVarianceNormalization", "RotaryEmbedding", "Shrink",
}  # fmt: skip
# Each of their cases has a sequence as an input or an output. test_functions.py runs them.
WITHOUT_CASES = {
    "ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase",
    "SequenceInsert", "SequenceLength", "SplitToSequence",
}  # fmt: skip
OPERATORS = sorted(
    name for name in {*READERS, *DEFINED_AS_FUNCTIONS} - WITHOUT_CASES if onnx.defs.has(name)
)
OLDEST_OPSET = 7


class Gap(NamedTuple):
    cases: str
    """A pattern for their names."""
    reason: str
    outcomes: tuple[str, ...] = ("refused",)
    routes: tuple[str, ...] = ("the executor", "ONNX", "TFLite")


GAPS = [
    Gap("training_dropout|batchnorm_.*training", "only inference is converted"),
    Gap("tf_crop_and_resize", "no op resizes a region"),
    Gap("maxpool_with_argmax", "no op gives the indices of a pool"),
    Gap("linear_blocked", "no type has scales for blocks"),
    Gap("einsum_.*diagonal", "no op takes a diagonal"),
    Gap("test_scan_sum", "opset 8's Scan is another operator than the later one"),
    Gap(
        "averagepool_3d_dilations_large.*pad_is_1_ceil_mode_is_True",
        "onnxruntime differs from the case too",
        ("wrong",),
    ),
    Gap("test_quantizelinear_uint16", "TFLite quantizes to no uint16", routes=("TFLite",)),
    Gap("attention_local_window_gqa_rank4_mask", "its softmax is in float64", routes=("TFLite",)),
]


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
    for opset in model.opset_import:  # a case has the first opset that defines its operator so
        opset.version = max(opset.version, 0 if opset.domain else OLDEST_OPSET)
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
    yield "ONNX", lambda: OnnxRuntime(converted(model, folder / "m.onnx"))(*arrays.values())
    ports = (*case.model.graph.input, *case.model.graph.output)
    if any(each.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE for each in ports):
        return  # TFLite has no float64
    yield "TFLite", lambda: LiteRt(converted(model, folder / "m.tflite"))(*arrays.values())


def outcome_of(case, run):
    try:
        check(case, run())
    except lstmconv.UnsupportedError as error:
        return "refused", error
    except AssertionError as error:
        return "wrong", error
    return "right", "so it is no gap now"


def gap_of(case, route):
    return next((g for g in GAPS if route in g.routes and re.search(g.cases, case.name)), None)


@pytest.mark.parametrize("operator", OPERATORS)
def test_every_case_is_right_but_for_the_known_gaps(operator, tmp_path):
    faults, compared = [], 0
    for case in cases_by_operator()[operator]:
        for route, run in runs(case, tmp_path):
            (outcome, why), gap = outcome_of(case, run), gap_of(case, route)
            compared += outcome == "right"
            if outcome not in (gap.outcomes if gap else ["right"]):
                why = " ".join(str(why).split())[:300]
                faults.append(f"{case.name} on {route} is {outcome}: {why}")
    assert not faults, "\n".join(faults)
    assert compared


def test_each_gap_is_of_a_case():
    names = [case.name for name in OPERATORS for case in cases_by_operator()[name]]
    assert [gap for gap in GAPS if not any(re.search(gap.cases, name) for name in names)] == []


def test_the_operators_without_cases_are_read_and_still_have_none():
    assert WITHOUT_CASES - READERS.keys() == WITHOUT_CASES & cases_by_operator().keys() == set()
