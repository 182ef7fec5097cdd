"""Forms that pass Android's validator and then fail: each is read, and none is written."""

import json

import numpy as np
import pytest

import lstmconv
from lstmconv import ops
from lstmconv.ir import F16, I8, Quantization, constant
from tests.formats.nnapi.graphs import (
    Android,
    assert_same,
    counting_loop,
    document,
    floats,
    operations,
    read,
    run,
    saved,
    scalar,
    subgraph,
    tensor,
    traced,
    write,
)
from tests.support import OnnxRuntime, converted, onnx_file


def graphs(path):
    content = json.loads(path.read_text())
    return [content["main"], *content["referenced"]]


def calls(path, *names):
    """The input operands of each such operation, in every graph."""
    return [
        [graph["operands"][k] for k in each["inputs"]]
        for graph in graphs(path)
        for each in graph["operations"]
        if each["type"] in names
    ]


def written(function, *arrays, folder, tolerance=1e-5):
    """The path of a file that computes what `function` does."""
    (model, feeds), path, notes = traced(function, *arrays), folder / "m.nnapi.json", []
    write(model, path)
    assert_same(run(read(path, notes), feeds), run(model, feeds), tolerance)
    assert not notes
    return path


def rewritten(content, folder):
    """The notes on reading a stored graph, and the graph as it is written again."""
    source, notes = saved(content, folder), []
    read(source, notes)
    return " ".join(notes), converted(source, folder / "again.nnapi.json")


@pytest.fixture
def no_negative_indices(monkeypatch):
    """The executor counts them from the end, where Android fails."""
    evaluate = ops.Gather.evaluate

    def strictly(op, x, indices):
        assert op.wraps or indices.min(initial=0) >= 0
        return evaluate(op, x, indices)

    monkeypatch.setattr(ops.Gather, "evaluate", strictly)


def is_negative(x):
    return ops.less(ops.reduce("sum", x, [0]), 0)


def branch(x):
    return ops.branch(is_negative(x), lambda: [ops.tanh(x)], lambda: [ops.mul(x, 3)])[0]


def loop(x, body=lambda x: [ops.mul(x, 2)], count=1):
    def step(state):
        results = body(state[1])
        return [ops.less(ops.reduce("max", ops.absolute(results[0]), [0]), 9), *results]

    return ops.loop(ops.new_counter(), None, [ops.logical_not(is_negative(x)), *[x] * count], step)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [y := branch(x), ops.tanh(y)],
        lambda x: [y := branch(x), y],
        lambda x: [*(results := loop(x)), ops.where(results[0], x, results[1])],
        lambda x: loop(x, lambda x: [y := branch(x), ops.tanh(y)], 2)[1:],
    ],
    ids=["branch", "twice", "loop", "in a body"],
)
def test_no_result_of_control_flow_is_both_an_output_and_read(function, tmp_path):
    path = written(function, np.array([1, 0.5], np.float32), folder=tmp_path)
    assert calls(path, "IF", "WHILE")
    for graph in graphs(path):
        steps = graph["operations"]
        results = {k for each in steps if each["type"] in ("IF", "WHILE") for k in each["outputs"]}
        reread = {k for each in steps for k in each["inputs"]}
        assert not results & reread & set(graph["outputIndexes"])


def test_stored_result_that_is_an_output_and_read(tmp_path):
    content = counting_loop()
    content["main"]["operands"].append(tensor(2) | {"lifetime": "SUBGRAPH_OUTPUT"})
    content["main"]["operations"].append({"type": "NEG", "inputs": [5], "outputs": [6]})
    content["main"]["outputIndexes"].append(6)
    notes, path = rewritten(content, tmp_path)
    assert "aborts on a result" in notes
    assert_same(run(read(path), {"x": np.float32([1, 2]), "n": np.int32([2])}), [[4, 8], [-4, -8]])


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize(
    ("dilation", "padding", "is_apart"), [(1, 2, True), (2, 2, False), (2, 3, True)]
)
def test_convolution_padded_by_its_dilated_kernel(groups, dilation, padding, is_apart, tmp_path):
    conv = ops.Conv((2, 2), (1, 1), (1, dilation), (1, 0), (0, padding), groups)
    weights = constant(floats(4, 2, 2, 4 // groups))
    path = written(lambda x: conv(x, weights, None), floats(1, 3, 5, 4), folder=tmp_path)
    assert ("PAD" in operations(path)) == is_apart


def test_integer_convolution_with_wide_padding_stays_in_integers(tmp_path):
    quantize = ops.Quantize(I8, Quantization.of(0.05, 3))
    weights = ops.dequantize(ops.Quantize(I8, Quantization.of(0.02))(constant(floats(2, 1, 3))))
    conv = ops.Conv((1,), (1,), (1,), (1,), (1,))

    def function(x):
        return quantize(conv(ops.dequantize(quantize(x)), weights, None))

    (model, feeds), path = traced(function, floats(1, 4, 3)), tmp_path / "m.nnapi.json"
    write(model, path)
    steps = np.subtract(run(read(path), feeds), run(model, feeds), dtype=int)
    assert np.abs(steps).max() <= 1  # the integer kernel rounds twice
    ((x, *_),) = calls(path, "CONV_2D")
    assert (x["type"], x["dimensions"]) == ("TENSOR_QUANT8_ASYMM_SIGNED", [1, 1, 6, 3])


@pytest.mark.parametrize("name", ["MAX_POOL_2D", "AVERAGE_POOL_2D"])
def test_stored_pool_padded_by_its_window(name, tmp_path):
    """The stride passes over the one place where the window would hold only padding."""
    options = [scalar(k) for k in (0, 2, 0, 0, 2, 1, 2, 1, 0)]
    operands = [tensor(1, 1, 3, 1), *options, tensor(1, 1, 2, 1)]
    content = document(operands, [(name, [*range(10)], [10])], [0], [10])
    notes, path = rewritten(content, tmp_path)
    assert "as wide as the window" in notes
    assert {each["value"][0] for call in calls(path, name) for each in call[1:5]} == {0}
    (y,) = run(read(path), {"x": np.float32([-1, -3, -5]).reshape(1, 1, 3, 1)})
    assert y.ravel().tolist() == [-1 if "MAX" in name else -2, -5]


def rnn(x):
    weights, recurrent, bias = (constant(floats(*s), F16) for s in [(3, 4), (3, 3), (3,)])
    return ops.Rnn().on(ops.Operands(x, (weights,), (recurrent,), (bias,)))


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("LOG_SOFTMAX", ops.Softmax(2, log=True)),
        ("REDUCE_SUM", lambda x: ops.reduce("sum", x, [2])),
        ("REDUCE_PROD", lambda x: ops.reduce("prod", x, [2])),
        ("BATCH_MATMUL", lambda x: ops.matmul(x, ops.transpose(x, (0, 2, 1)))),
        ("UNIDIRECTIONAL_SEQUENCE_RNN", rnn),
    ],
)
def test_float16_is_accumulated_in_float32(name, function, tmp_path):
    path = written(function, floats(2, 3, 4).astype(F16), folder=tmp_path, tolerance=2**-10)
    assert [x["type"] for x, *_ in calls(path, name)] == ["TENSOR_FLOAT32"]
    assert {each.dtype for each in read(path).output_values} == {F16}


def test_stored_float16_sum(tmp_path):
    axes, keep = tensor(1, type="INT32", value=[0]), scalar(True, "BOOL")
    operands = [tensor(3000, type="FLOAT16"), axes, keep, tensor(1, type="FLOAT16")]
    notes, path = rewritten(
        document(operands, [("REDUCE_SUM", [0, 1, 2], [3])], [0], [3]), tmp_path
    )
    assert "accumulates in float16" in notes
    assert run(read(path), {"x": np.ones(3000, F16)}) == [3000]


@pytest.mark.parametrize(
    ("node", "shape"),
    [("Gather<axis=1>", "2,2,2"), ("GatherElements<axis=1>", "2,2"), ("GatherND", "2")],
)
@pytest.mark.usefixtures("no_negative_indices")
def test_negative_indices_are_counted_from_the_start(node, shape, tmp_path):
    text = f"(float[2,3] x, int64[2,2] k) => (float[{shape}] y) {{ y = {node}(x, k) }}"
    source, x, k = onnx_file(tmp_path / "m.onnx", text), floats(2, 3), np.array([[-1, -3], [0, -2]])
    model = read(converted(source, tmp_path / "m.nnapi.json"))
    assert_same(run(model, {"x": x, "k": k.astype(np.int32)}), OnnxRuntime(source)(x, k))


def test_stored_negative_indices(tmp_path):
    indices = tensor(3000, type="INT32", value=[-1, 0, -2] * 1000)
    operands = [tensor(3), scalar(0), indices, tensor(3000)]
    notes, path = rewritten(document(operands, [("GATHER", [0, 1, 2], [3])], [0], [3]), tmp_path)
    assert "negative index" in notes
    assert np.fromfile(path.with_suffix(".bin"), np.int32, 3000).tolist() == [2, 0, 1] * 1000


LOOPS = {
    "a limit and a condition": ("twenty, yes", "u = Add(p, p)"),
    "a limit that comes first": ("two, yes", "u = Add(p, p)"),
    "the trip as a number": ("twenty, yes", "t = Cast<to=1>(i) u = Add(p, t)"),
    "the trip as a position": ("five, yes", "row = Gather(x, i) u = Add(p, row)"),
    "a formula of the trip": (
        "five, yes",
        "j = Sub(five, i) k = Div(j, two) row = Gather(x, k) u = Add(p, row)",
    ),
    "a count that is an input": ('n, ""', "row = Gather(x, i) u = Mul(p, row)"),
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.usefixtures("no_negative_indices")
def test_loop_that_counts_is_a_while(name, tmp_path):
    ends, body = LOOPS[name]
    text = f"""(float[1] a, float[5,1] x, int64 n) => (float[1] y) {{
        y = Loop({ends}, a) <body = b (int64 i, bool go, float[1] p) => (bool[1] m, float[1] u) {{
            {body} m = Less(u, nine)
        }}>
    }}"""
    numbers = {"two": 2, "five": 5, "twenty": 20, "yes": True, "nine": np.float32([9])}
    if '""' in ends:
        text = text.replace("m = Less(u, nine)", "m = Identity(go)").replace("bool[1] m", "bool m")
    source = onnx_file(tmp_path / "m.onnx", text, **numbers)
    path = converted(source, tmp_path / "m.nnapi.json")
    assert operations(path).count("WHILE") == 1
    x = np.float32([[1], [2], [3], [4], [5]])
    for a, n in [(0.1, 3), (5, 0), (-40, 5)]:
        feeds = {"a": np.float32([a]), "x": x, "n": np.int32([n])}
        assert_same(run(read(path), feeds), OnnxRuntime(source)(feeds["a"], x, np.array(n)))


@pytest.mark.parametrize("features", [["state-outputs"], ["h-input", "c-input"]])
@pytest.mark.parametrize("kind", ["step", "sequence"])
def test_int8_with_a_cell_state_in_floats(kind, features, tmp_path):
    options = {"kind": kind, "features": ["layer-norm", *features], "steps": 2, "verify": False}
    (case,) = lstmconv.make(tmp_path / "m.nnapi.json", **options)
    feeds, expected = dict(np.load(case.inputs)), np.load(case.expected)
    samples = {name: array[None] for name, array in feeds.items()}
    options = {"quantize": "int8", "calibration": samples, "float_io": True, "verify": False}
    result = lstmconv.convert(case.model, tmp_path / "int8.nnapi.json", **options)
    assert any("16-bit cell state" in note for note in result.notes)
    got = lstmconv.run(result.files[0], feeds)
    assert {array.dtype.name for array in got.values()} == {"float32"}
    assert_same(got.values(), expected.values(), 0.05)


@pytest.mark.parametrize(
    ("name", "meaning"),
    [
        ("LESS", np.less),
        ("LESS_EQUAL", np.less_equal),
        ("GREATER", np.greater),
        ("GREATER_EQUAL", np.greater_equal),
        ("NOT_EQUAL", np.not_equal),
    ],
)
def test_booleans_are_ordered(name, meaning, tmp_path):
    content = document([tensor(4, type="BOOL8")] * 3, [(name, [0, 1], [2])], [0, 1], [2])
    a, b = np.array([[0, 0, 1, 1], [0, 1, 0, 1]], bool)
    assert_same(run(read(rewritten(content, tmp_path)[1]), {"a": a, "b": b}), [meaning(a, b)])


def test_quantized_top_k_keeps_the_order_of_ties(tmp_path):
    q = {"type": "QUANT8_ASYMM", "scale": 2, "zeroPoint": 128}
    operands = [tensor(1, 4, **q), scalar(3), tensor(1, 3, **q), tensor(1, 3, type="INT32")]
    _, path = rewritten(document(operands, [("TOPK_V2", [0, 1], [2, 3])], [0], [2, 3]), tmp_path)
    assert "TOPK_V2" not in operations(path)
    assert_same(
        run(read(path), {"x": np.uint8([[7, 200, 7, 200]])}), [[[200, 200, 7]], [[1, 3, 0]]]
    )


def test_signed_depthwise_convolution_whose_weights_are_inputs(tmp_path):
    def signed(*shape, scale):
        return tensor(*shape, type="QUANT8_ASYMM_SIGNED", scale=scale, zeroPoint=-128)

    inputs = [*[signed(1, 1, 2, 2, scale=0.5)] * 2, tensor(2, type="INT32", scale=0.25)]
    operands = [*inputs, scalar(0), scalar(1), signed(1, 1, 1, 2, scale=1)]
    operation = ("DEPTHWISE_CONV_2D", [0, 1, 2, 3, 3, 3, 3, 4, 4, 4, 3], [5])
    _, path = rewritten(document(operands, [operation], [0, 1, 2], [5]), tmp_path)
    x, weights = (np.int8(steps).reshape(1, 1, 2, 2) for steps in ([2, 4, 6, 8], [2, 2, 4, 6]))
    feeds = {"x": x + np.int8(-128), "w": weights + np.int8(-128), "b": np.int32([4, -8])}
    assert run(read(path), feeds)[0].ravel().tolist() == [8 - 128, 12 - 128]


@pytest.mark.parametrize(
    ("begin", "end", "stride", "is_fault"),
    [
        *((-1, 0, 1, True), (1, 3, 1, True), (2, 1, -1, True)),
        *((-2, -1, 1, False), (0, 3, 5, False), (-9, 1, 1, False)),
    ],
)
def test_shrunk_axis_takes_the_element_at_begin(begin, end, stride, is_fault, tmp_path):
    spans = [tensor(2, type="INT32", value=[k, 1]) for k in (begin, end, stride)]
    operands = [tensor(3, 2), *spans, scalar(2), scalar(1), tensor(2)]
    content = document(operands, [("STRIDED_SLICE", [0, 1, 2, 3, 4, 4, 5], [6])], [0], [6])
    notes, path = rewritten(content, tmp_path)
    assert ("shrunk axis" in notes) == is_fault
    assert_same(run(read(path), {"x": floats(3, 2)}), [floats(3, 2)[begin:][0]])


def constant_or(x):
    return ops.branch(is_negative(x), lambda: [constant(floats(2))], lambda: [ops.tanh(x)])


def compact_constants(x):
    stored = ops.dequantize(constant([1, 2], I8, Quantization.of(0.5)))
    return ops.branch(is_negative(x), lambda: [stored], lambda: [constant(floats(2))])


def constant_body(x):
    start, last = [is_negative(x), x], [constant(False), constant(floats(2))]
    return ops.loop(ops.new_counter(), None, start, lambda state: last)[1:]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "function", [constant_or, compact_constants, constant_body, lambda x: loop(x, nested)[1:]]
)
def test_no_graph_reads_only_constants(function, sign, tmp_path):
    path = written(function, np.float32([1, 0.5]) * sign, folder=tmp_path)
    assert calls(path, "IF", "WHILE")
    for graph in graphs(path):
        reached = set(graph["inputIndexes"])
        for each in graph["operations"]:
            reached |= set(each["outputs"]) if reached & set(each["inputs"]) else set()
        assert reached >= set(graph["outputIndexes"])


def nested(x):
    return ops.branch(is_negative(x), lambda: [ops.mul(x, 2)], lambda: [constant([9, 9], x.dtype)])


def test_stored_branch_that_reads_only_constants(tmp_path):
    x, two = tensor(2), tensor(2, value=[1, 2])
    branches = [subgraph([x, two, x], [("NEG", [k], [2])], [0], [2]) for k in (0, 1)]
    models = [{"type": "MODEL", "lifetime": "SUBGRAPH", "value": [index]} for index in (0, 1)]
    operands, steps = [tensor(1, type="BOOL8"), *models, x, x], [("IF", [0, 1, 2, 3], [4])]
    notes, path = rewritten(document(operands, steps, [0, 3], [4], referenced=branches), tmp_path)
    assert "reads only constants" in notes
    assert_same(Android(path)(np.array([False]), floats(2)), [np.float32([-1, -2])])
