"""A hint to cut a model works when it is pasted."""

import json
import shlex
from dataclasses import replace

import numpy as np
import onnx
import pytest

from lstmconv.formats.tflite.document import Document
from lstmconv.formats.tflite.encoder import encode
from tests.formats.tflite.graphs import Graph
from tests.support import assert_same, normal, onnx_file, runtime

IDS, TABLE = np.int64([[1, 4, 0]]), normal(5, 2)


def resource(graph, kind, **options):
    result = graph.op(kind, **options)
    graph.graph.tensors[-1] = replace(graph.graph.tensors[-1], type="RESOURCE")
    return result


def call(graph, kind, *inputs, **options):
    """Add an operator that has no result."""
    graph.op(kind, *inputs, **options)
    graph.graph.operators[-1].outputs.clear()
    graph.graph.outputs = []


def tflite_lookup(path, has_weights=True):
    """Keras leaves the weights in variables if the model has a table."""
    main, init = Graph(), Graph("init")
    call(init, "HASHTABLE_IMPORT", resource(init, "HASHTABLE", TableId=1), IDS[0], IDS[0])
    if has_weights:
        call(init, "ASSIGN_VARIABLE", resource(init, "VAR_HANDLE", SharedName="w"), TABLE)
    keys = main.input(IDS, "keys")
    call(main, "CALL_ONCE", InitSubgraphIndex=1)
    weights = main.op("READ_VARIABLE", resource(main, "VAR_HANDLE", SharedName="w"), shape=(5, 2))
    table = resource(main, "HASHTABLE", TableId=1)
    ids = main.op(
        "HASHTABLE_FIND", table, keys, IDS[0, :1], dtype="int64", shape=(1, 3), called="ids"
    )
    main.op("TANH", main.op("GATHER", weights, ids, shape=(1, 3, 2)), shape=(1, 3, 2))
    with path.with_suffix(".tflite").open("wb") as file:
        encode(Document([main.graph, init.graph], {"serving_default": main.signature(0)}), file)
    return path.with_suffix(".tflite")


def onnx_lookup(front):
    def write(path):
        graph = f"""(string[1, 3] keys) => (float[] y) {{ {front}
            rows = Gather(table, ids) a = Neg(rows) b = Neg(a) y = Tanh(b) }}"""
        model = onnx.load(onnx_file(path.with_suffix(".onnx"), graph, table=TABLE))
        model.producer_name = "tf2onnx"
        onnx.save(model, path.with_suffix(".onnx"))
        return path.with_suffix(".onnx")

    return write


def hints(command, source, target):
    result = command("convert", source, target, "--json")
    assert result.exit_code == 3
    return {each["hint"] for each in json.loads(result.stdout)["error"]["problems"]}


@pytest.mark.parametrize(
    "write",
    [
        tflite_lookup,
        onnx_lookup("ids = vendor.Lookup(keys)"),
        onnx_lookup("ids = LookupTableFindV2(handle, keys, default)"),
        onnx_lookup("m, n = StringSplitV2(keys) ids = Add(m, n)"),
    ],
)
def test_the_hint_names_only_the_result_of_the_lookup(write, command, tmp_path):
    source, target = write(tmp_path / "source"), tmp_path / "m.onnx"
    (hint,) = hints(command, source, target)
    flags = shlex.split(hint.partition(", ")[0])
    assert flags[:2] == ["--cut-input", "ids"] and flags.count("--cut-input") == 1
    shape = ["--shape", "ids=1,3"] if "for the sizes there" in hint else []
    assert command("convert", source, target, *flags, *shape).exit_code == 0
    assert_same(runtime(target)(IDS), [np.tanh(TABLE[IDS])])


@pytest.mark.parametrize("before", ["Identity", "vendor.Filter"])
@pytest.mark.parametrize("after", ["Det", "vendor.Decode"])
def test_a_cut_at_either_end_can_be_followed(before, after, command, tmp_path):
    graph = f"""(float[5, 1, 3] x) => (float[] y) {{
        features = {before}(x) "", h = LSTM<hidden_size=4>(features, W, R)
        matrix = Reshape(h, square) y = {after}(matrix) }}"""
    weights = {"W": normal(1, 16, 3), "R": normal(1, 16, 4), "square": np.int64([2, 2])}
    source, target = onnx_file(tmp_path / "m.onnx", graph, **weights), tmp_path / "m.tflite"
    (hint,) = hints(command, source, target)
    assert command("convert", source, target, *shlex.split(hint.partition(", ")[0])).exit_code == 0


def test_no_cut_is_offered_for_a_file_that_lacks_its_weights(command, tmp_path):
    found = hints(command, tflite_lookup(tmp_path / "source", False), tmp_path / "m.onnx")
    assert any("SavedModel" in hint for hint in found)
    assert not any("--cut-input" in hint for hint in found)
