"""Files that people write: what is tolerated, and how a mistake is pointed at."""

import codecs
import json
import random
import re
import shutil

import numpy as np
import pytest

from lstmconv.errors import Error, InvalidModelError, UnsupportedError
from lstmconv.executor import Executor
from lstmconv.formats.nnapi.codes import OPERATION_CODES
from tests.formats.nnapi.graphs import (
    assert_same,
    counting_loop,
    document,
    kernel_case,
    read,
    run,
    saved,
    scalar,
    tensor,
    write,
)

ONES = {"x": np.ones(2, np.float32)}
OMITTED = {"type": "TENSOR_FLOAT32", "lifetime": "NO_VALUE"}


def addition():
    operands = [tensor(2), tensor(2, value=[1.0, -3.0]), scalar(1), tensor(2)]
    return document(operands, [("ADD", [0, 1, 2], [3])], [0], [3])


def changed(content, changes):
    """`changes` maps dotted paths to new values."""
    for path, value in changes.items():
        *keys, last = (int(key) if key.isdigit() else key for key in path.split("."))
        parent = content
        for key in keys:
            parent = parent[key]
        parent[last] = value
    return content


def with_inputs(name, folder, changes):
    """A recurrent model whose one operation has other operands at these positions."""
    path, *_ = kernel_case(name)
    shutil.copy(path.with_suffix(".bin"), folder)
    content = json.loads(path.read_text())
    main = content["main"]
    for position, operand in changes.items():
        main["operations"][0]["inputs"][position] = len(main["operands"])
        main["operands"].append(operand)
    return saved(content, folder)


@pytest.mark.parametrize(
    "changes",
    [
        {"main.operations.0.type": "aneuralnetworks_add"},
        {"main.operations.0.type": OPERATION_CODES["ADD"], "main.operands.0.type": 3},
        {"main.operands.0.lifetime": "Model_Input", "main.operands.3.lifetime": 2},
        {"main.operands.1.value": [1, -3], "main.operands.2.value": [1.0], "version": 1.0},
        {"main.operands.3.dimensions": [], "main.operands.0.dimensions": [0]},
        {"main.operands.1.value": [1, "-inf"], "pools": None},
    ],
)
def test_other_spellings_mean_the_same(changes, tmp_path):
    assert_same(run(read(saved(changed(addition(), changes), tmp_path)), ONES), [[2, 0]])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_text(encoding, tmp_path):
    path = tmp_path / "windows.nnapi.json"
    path.write_bytes(
        codecs.encode(json.dumps(addition(), indent=2).replace("\n", "\r\n"), encoding)
    )
    assert_same(run(read(path), ONES), [[2, 0]])


def test_operations_may_come_in_any_order(tmp_path):
    content = document([tensor(2)] * 3, [("NEG", [1], [2]), ("EXP", [0], [1])], [0], [2])
    assert_same(run(read(saved(content, tmp_path)), ONES), [[-np.e, -np.e]])


@pytest.mark.parametrize(
    ("changes", "at", "why"),
    [
        ({"version": 3}, "version", "has version 3"),
        ({"format": "onnx"}, "format", 'expected "nnapi-graph"'),
        ({"main.operands.0.dimension": [2]}, "main.operands[0]", "'dimension' is unknown"),
        ({"main.operands.0.type": "FLOAT64"}, "main.operands[0].type", "an operand type"),
        ({"main.operands.0.dimensions": [-1]}, "main.operands[0].dimensions[0]", "whole number"),
        ({"main.operands.0.scale": 0.5}, "main.operands[0]", "cannot have the scale"),
        ({"main.operands.0.dimensions": [2**31] * 4}, "main.operands[0]", "larger than"),
        ({"main.operands.1.value": [1]}, "main.operands[1].value", "2 elements, not 1"),
        ({"main.operands.1.value": [1, "2"]}, "main.operands[1].value[1]", "expected a number"),
        ({"main.operands.1.value": [1, 1e39]}, "main.operands[1].value[1]", "fits float32"),
        ({"main.operands.2.value": [0.5]}, "main.operands[2].value[0]", "whole number"),
        ({"main.operands.2.value": [7]}, "main.operations[0].inputs[2] (fuse of ADD)", "3 (ReLU6)"),
        ({"main.operands.1": OMITTED}, "main.operations[0].inputs[1] (b of ADD)", "be omitted"),
        ({"main.operands.3.dimensions": [3]}, "main.operations[0].outputs[0]", "gives float32[2]"),
        ({"main.operations.0.inputs": [0, 1]}, "main.operations[0]", "takes 3 inputs"),
        ({"main.operations.0.inputs.1": 9}, "main.operations[0].inputs[1]", "no operand 9"),
        ({"main.operations.0.inputs.1": 3}, "main.operations[0]", "cycle"),
        ({"main.operations.0.outputs.0": 1}, "main.operations[0].outputs[0]", "cannot write"),
        ({"main.inputIndexes": [0, 0]}, "main.inputIndexes[1]", "listed twice"),
        ({"pools": ["../secret.bin"]}, "pools[0]", "outside the model's folder"),
    ],
)
def test_mistake_is_pointed_at(changes, at, why, tmp_path):
    with pytest.raises(InvalidModelError) as caught:
        read(saved(changed(addition(), changes), tmp_path))
    problem = caught.value.problems[0]
    assert problem.at.startswith(at)
    assert why in problem.why


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ('{"format": "nnapi-graph",\n}', "line 2|line 1, column 25"),
        ('{"format": 1, "format": 2}', "'format' is given twice"),
        ('{"main": ' + "[" * 100_000, "not JSON"),
    ],
    ids=["trailing comma", "repeated key", "deep nesting"],
)
def test_broken_json(text, why, tmp_path):
    path = tmp_path / "broken.nnapi.json"
    path.write_text(text)
    with pytest.raises(InvalidModelError, match=why):
        read(path)


@pytest.mark.parametrize(
    ("name", "position", "operand", "meaning", "why"),
    [
        ("step_projected", 9, OMITTED, "cell_to_input_weights", "expected a value: with peepholes"),
        ("step_projected", 12, OMITTED, "input_gate_bias", "or none of them (CIFG)"),
        ("step_projected", 1, tensor(9, 5, value=[0] * 45), "input_to_input", "shape [9, 6], not"),
        ("step_projected", 17, OMITTED | {"type": 8}, "projection_bias", "expected TENSOR_FLOAT32"),
        ("step_projected", 20, scalar(5), "activation", "4 (tanh)"),
        ("step_projected", 21, scalar(-1, "FLOAT32"), "cell_clip", "cannot be negative"),
        ("step", 23, tensor(1, value=[1]), "input_layer_norm", "expected NO_VALUE: CIFG"),
        ("cross_linked", 45, OMITTED, "bw_aux_input_to_forget", "cross linking needs"),
        ("cross_linked", 51, scalar(True, "BOOL"), "merge_outputs", "6 outputs do not fit"),
    ],
)
def test_lstm_mistake_names_the_operand(name, position, operand, meaning, why, tmp_path):
    with pytest.raises(InvalidModelError) as caught:
        read(with_inputs(name, tmp_path, {position: operand}))
    (problem,) = caught.value.problems
    assert problem.at.startswith(f"main.operations[0].inputs[{position}] ({meaning}")
    assert why in problem.why


def test_empty_constant_is_an_omitted_operand(tmp_path):
    path = with_inputs("step_projected", tmp_path, {17: tensor(0, value=[])})
    original, feeds, _ = kernel_case("step_projected")
    assert_same(run(read(path), feeds), run(read(original), feeds), 0)


def test_form_that_the_kernel_gets_wrong_is_noted_and_not_written(tmp_path):
    notes, target = [], tmp_path / "out.nnapi.json"
    model = read(with_inputs("step_projected", tmp_path, {20: scalar(0)}), notes)
    assert "miscomputes an LSTM with no activation" in notes[0]
    write(model, target)
    feeds = kernel_case("step_projected")[1]
    assert '"LSTM"' not in target.read_text()
    assert_same(run(read(target), feeds), run(model, feeds))


def test_short_pool(tmp_path):
    path = with_inputs("step_projected", tmp_path, {})
    (tmp_path / "model.nnapi.bin").write_bytes(bytes(300))
    with pytest.raises(InvalidModelError, match=r"location\n.*the pool has 300"):
        read(path)


def test_small_pool_cannot_stand_for_gigabytes(tmp_path):
    (tmp_path / "pool.bin").write_bytes(bytes(1 << 20))
    location = {"poolIndex": 0, "offset": 0, "length": 1 << 20}
    operand = tensor(1 << 18, lifetime="CONSTANT_REFERENCE", location=location)
    with pytest.raises(InvalidModelError, match="all constants"):
        read(saved(document([operand] * 2000, [], [], [], pools=["pool.bin"]), tmp_path))


def test_every_unsupported_operation_is_listed(tmp_path):
    content = document([tensor(2)] * 3, [("SVDF", [0], [1]), ("ROI_ALIGN", [0], [2])], [0], [1, 2])
    with pytest.raises(UnsupportedError, match=r"(?s)SVDF.*ROI_ALIGN"):
        read(saved(content, tmp_path))


def test_option_that_is_a_model_input_needs_setting(tmp_path):
    fuse = {"name": "fuse", "type": "INT32", "lifetime": "SUBGRAPH_INPUT"}
    path = saved(
        changed(addition(), {"main.operands.2": fuse, "main.inputIndexes": [0, 2]}), tmp_path
    )
    with pytest.raises(UnsupportedError, match=r"constants={'fuse': "):
        read(path)
    assert_same(run(read(path, constants={"fuse": 0}), ONES), [[2, -2]])


def test_integer_division_rounds_down(tmp_path):
    operands = [tensor(4, type="INT32"), tensor(4, type="INT32", value=[2, 2, -2, -2]), scalar(0)]
    content = document([*operands, operands[0]], [("DIV", [0, 1, 2], [3])], [0], [3])
    assert_same(run(read(saved(content, tmp_path)), {"x": [7, -7, 7, -7]}), [[3, -4, -4, 3]])


@pytest.mark.parametrize("limit", [0, 3])
def test_while_is_read_and_written(limit, tmp_path):
    model, target = read(saved(counting_loop(), tmp_path)), tmp_path / "out.nnapi.json"
    write(model, target)
    for each in (model, read(target)):
        assert_same(run(each, ONES | {"limit": [limit]}), [[2.0**limit] * 2])


def test_graph_that_calls_itself(tmp_path):
    content = counting_loop()
    inner = json.loads(json.dumps(content["main"]))
    content["referenced"][1] = changed(
        inner,
        {"operands.2": inner["operands"][1], "inputIndexes": [0, 2, 1]},
    )
    with pytest.raises(InvalidModelError, match="nesting"):
        read(saved(content, tmp_path))


def test_damaged_files_give_only_our_errors(tmp_path):
    rng = random.Random(0)
    texts = [with_inputs("parallel_linked", tmp_path, {}).read_text(), json.dumps(counting_loop())]
    tokens = ["0", "1", "2", "7", "-1", "4294967295", "1e400", "[]", "{}", "null", '"NO_VALUE"']
    path, refused = tmp_path / "damaged.nnapi.json", 0
    for _ in range(150):
        text = rng.choice(texts)
        spot = rng.choice(list(re.finditer(r'(?<![\d.-])\d+(?![\d.])|"[A-Z_\d]+"|\[[^][]*]', text)))
        path.write_text(text[: spot.start()] + rng.choice(tokens) + text[spot.end() :])
        try:
            Executor(read(path))
        except Error:
            refused += 1
    assert refused > 100
