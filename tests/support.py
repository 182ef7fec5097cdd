"""Small models, and the real runtimes called directly, with none of lstmconv in between."""

import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tflite
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import lstmconv
from lstmconv.diagnostics import Diagnostics
from lstmconv.formats.catalog import DEFAULT_SIGNATURE, target_format
from lstmconv.formats.options import ExportOptions, ReadOptions
from lstmconv.formats.publishing import publish, staging
from lstmconv.passes.legalize import legalize
from lstmconv.passes.naming import name_layers
from lstmconv.passes.planner import make_plan
from lstmconv.pipeline.importing import import_model
from lstmconv.pipeline.loading import load
from lstmconv.pipeline.source import ModelSource
from lstmconv.pipeline.writing import Destination, write

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "fixtures"
onnxruntime.set_default_logger_severity(4)

posix_only = pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes or signals")
needs_micro = pytest.mark.skipif(not find_spec("tflite_micro"), reason="no wheel for this platform")
needs_links = pytest.mark.skipif(os.name == "nt", reason="on Windows, links need a privilege")


def normal(*shape, seed=0, scale=1.0):
    return (scale * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype("float32")


def onnx_file(path, text, opset=18, **weights):
    """Write a model from ONNX's text syntax for a graph."""
    domains = "".join(
        f', "{name}" : 1' for name in ("com.microsoft", "local", "vendor") if name in text
    )
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : {opset}{domains}]> graph {text}'
    )
    arrays = (onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items())
    model.graph.initializer.extend(arrays)
    onnx.save(model, path)
    return path


def converted(source, target, **options):
    """Unverified, as the tests do their own judging."""
    return lstmconv.convert(source, target, verify=False, **options).files[0]


class OnnxRuntime:
    def __init__(self, path, checked=True):
        if checked:
            onnx.checker.check_model(path, full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(str(path), options)
        self.inputs = [each.name for each in self.session.get_inputs()]

    def __call__(self, *arrays):
        return self.session.run(None, dict(zip(self.inputs, arrays, strict=True)))


class LiteRt:
    """One interpreter, whose variables are never reset."""

    def __init__(self, path, delegate=True):
        kernels = (
            OpResolverType.AUTO if delegate else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        )
        self.interpreter = Interpreter(
            str(path), num_threads=1, experimental_op_resolver_type=kernels
        )
        self.interpreter.allocate_tensors()

    def __call__(self, *arrays):
        interpreter = self.interpreter
        inputs = list(zip(interpreter.get_input_details(), arrays, strict=True))
        if any(tuple(detail["shape"]) != np.shape(array) for detail, array in inputs):
            for detail, array in inputs:
                interpreter.resize_tensor_input(detail["index"], np.shape(array), strict=True)
            interpreter.allocate_tensors()
        for detail, array in inputs:
            interpreter.set_tensor(detail["index"], np.asarray(array, detail["dtype"]))
        interpreter.invoke()
        return [
            interpreter.get_tensor(each["index"]) if all(each["shape"]) else np.empty(each["shape"])
            for each in interpreter.get_output_details()
        ]


class Micro:
    def __init__(self, path):
        runtime = pytest.importorskip("tflite_micro", reason="no wheel for this platform").runtime

        self.interpreter = runtime.Interpreter.from_file(str(path), arena_size=1 << 22)
        self.output_count = tflite.Model.GetRootAs(path.read_bytes()).Subgraphs(0).OutputsLength()

    def __call__(self, *arrays):
        for index, array in enumerate(arrays):
            dtype = self.interpreter.get_input_details(index)["dtype"]
            self.interpreter.set_input(np.asarray(array, dtype), index)
        self.interpreter.invoke()
        return [self.interpreter.get_output(index).copy() for index in range(self.output_count)]


def runtime(path):
    return OnnxRuntime(path) if path.suffix == ".onnx" else LiteRt(path)


def operators(path):
    """The names of the main graph's operators, in order."""
    if path.suffix == ".onnx":
        return [node.op_type for node in onnx.load(path).graph.node]
    model = tflite.Model.GetRootAs(path.read_bytes())
    graph = model.Subgraphs(0)
    codes = (graph.Operators(k).OpcodeIndex() for k in range(graph.OperatorsLength()))
    return [tflite.opcode2name(model.OperatorCodes(code).BuiltinCode()) for code in codes]


def fused_count(path):
    return sum("LSTM" in name for name in operators(path))


def assert_same(got, expected, tolerance=2e-5):
    got, expected = list(got), list(expected)
    assert [np.shape(each) for each in got] == [np.shape(each) for each in expected]
    for ours, theirs in zip(got, expected):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=False)


def legalized(model, target, form="auto", diagnostics=None):
    """Plan and legalize a model of the IR as it is."""
    diagnostics = Diagnostics() if diagnostics is None else diagnostics
    name_layers(model.graph)
    return legalize(model, target, make_plan(model, target, form, diagnostics), diagnostics)


def exported(model, path, **options):
    """Legalize and write a model of the IR as it is, and give the notes."""
    format_, _ = target_format(path)
    options, diagnostics = ExportOptions(**options), Diagnostics()
    model = legalized(model, format_.profile(options), options.lstm, diagnostics)
    with staging(path) as folder:
        to = Destination(format_, options, path, folder)
        publish(write({DEFAULT_SIGNATURE: model}, to, diagnostics).path, path)
    return diagnostics.texts


def opened(path, **options):
    return import_model(ModelSource.open(path), ReadOptions(**options))


def imported(path, **options):
    """A file in the IR, as its importer gives it."""
    return opened(path, **options).model


def loaded(path, **options):
    """Likewise, but simplified and with its layers recovered."""
    return load(opened(path, **options)).model
