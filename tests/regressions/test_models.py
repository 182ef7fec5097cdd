"""Valid models that were once misread, refused, or converted with a silent loss."""

import numpy as np
import onnx
import pytest

import lstmconv
from lstmconv.formats.recorded import KEY
from tests.regressions.support import FILES, source_runtime
from tests.support import LiteRt, OnnxRuntime, assert_same, fused_count, normal, onnx_file, runtime

SUFFIXES = [".onnx", ".tflite", ".nnapi.json"]
REFUSED = {
    "external_buffer.tflite": "external tensors are not supported",
    "int2_weights.tflite": "int2 tensors are not supported",
    "sequence_output.onnx": "this is a sequence",
}


def results(path, *arrays):
    if path.suffix == ".json":
        return lstmconv.run(path, *arrays).values()
    return runtime(path)(*arrays)


def recorded(name, file):
    return list(np.load(FILES / name / f"{file}.npz").values())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_ids_into_a_quantized_table_stay_plain_and_may_be_negative(suffix, tmp_path):
    result = lstmconv.convert(FILES / "quantized_embedding/m.onnx", tmp_path / f"m{suffix}")
    ids = np.int64([[299, 0, -1, -300]])
    assert result.inputs[0].scale is None
    assert_same(results(result.files[0], ids), source_runtime("quantized_embedding")(ids))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("quantize", [None, "dynamic"])
def test_a_shared_matrix_is_stored_once(suffix, quantize, tmp_path):
    weights = normal(256, 256, scale=0.05)
    steps = " ".join(f"m{k} = MatMul(x{k}, w) x{k + 1} = Mul(m{k}, s{k})" for k in range(8))
    scales = {f"s{k}": np.float32(1 + k / 8) for k in range(8)}
    source = onnx_file(
        tmp_path / "source.onnx",
        f"(float[1,4,256] x0) => (float[1,4,256] x8) {{ {steps} }}",
        w=weights,
        **scales,
    )
    files = lstmconv.convert(source, tmp_path / f"m{suffix}", quantize=quantize).files
    assert sum(file.stat().st_size for file in files) < (0.45 if quantize else 1.1) * weights.nbytes


def test_a_loop_of_one_step_is_fused(tmp_path):
    (target,) = lstmconv.convert(FILES / "one_step_loop/m.tflite", tmp_path / "m.onnx").files
    (frames,), (expected,) = (recorded("one_step_loop", name) for name in ("inputs", "expected"))
    call, h, c = OnnxRuntime(target), *np.zeros((2, 1, 16), np.float32)
    for frame, wanted in zip(frames, expected):
        h, c, y = call(c, frame, h)
        assert_same([y], [wanted])
    assert fused_count(target) == 1


def test_a_ctc_decoder_converts_whole(tmp_path):
    (target,) = lstmconv.convert(FILES / "ctc_decoder/m.onnx", tmp_path / "m.tflite").files
    assert_same(
        LiteRt(target)(*recorded("ctc_decoder", "inputs")), recorded("ctc_decoder", "expected")
    )


def test_a_model_with_a_flex_decoder_is_cut_at_its_logits(tmp_path):
    source = FILES / "ctc_decoder/m.tflite"
    logits = next(t for t in lstmconv.inspect(source, tensors=True).tensors if "FULLY" in t.origin)
    result = lstmconv.convert(source, tmp_path / "m.onnx", keep_outputs=[logits.name])
    (scores,) = OnnxRuntime(result.files[0])(*recorded("ctc_decoder", "inputs"))
    best = scores[0].argmax(-1)
    labels = [n for k, n in enumerate(best) if n != 4 and (k == 0 or n != best[k - 1])]
    assert labels == recorded("ctc_decoder", "expected")[0][0].tolist()
    assert any(gate.reference.endswith("on LiteRT") for gate in result.verification.gates)


def test_a_string_lookup_is_left_out_and_the_embedding_is_not(tmp_path):
    with pytest.raises(lstmconv.UnsupportedError, match=r"cut_inputs=\['[^']*LookupTableFindV2'\]"):
        lstmconv.convert(FILES / "string_lookup/m.tflite", tmp_path / "m.onnx")


def test_metadata_travels_through_every_format(tmp_path):
    def properties(path):
        entries = onnx.load(path).metadata_props
        return {each.key: each.value for each in entries if each.key != KEY}

    source = FILES / "metadata/m.onnx"
    (there,) = lstmconv.convert(source, tmp_path / "there.tflite").files
    for start in (source, there):
        assert (
            properties(lstmconv.convert(start, tmp_path / "m.onnx").files[0])
            == properties(source)
            != {}
        )
    shapes = {"t": (1, 5), "n": (1,), "h": (2, 1, 16), "c": (2, 1, 16)}
    graph = lstmconv.convert(source, tmp_path / "m.nnapi.json", shapes=shapes, verify=False)
    (back,) = lstmconv.convert(graph.files[0], tmp_path / "back.onnx", verify=False).files
    assert properties(back) == properties(source)


def test_each_loss_of_picking_a_signature_is_noted(tmp_path):
    notes = lstmconv.convert(
        FILES / "signatures/m.tflite", tmp_path / "m.tflite", signature="infer"
    ).notes
    for part in (
        "not converted: 'tune'",
        "the variable 'Variable'",
        "'infer' is named 'serving_default'",
    ):
        assert any(part in note for note in notes)


def test_signatures_that_share_a_variable_are_refused_by_its_name(tmp_path):
    with pytest.raises(lstmconv.UnsupportedError, match="share the variable 'Variable'"):
        lstmconv.convert(FILES / "signatures/m.tflite", tmp_path / "m.tflite")


def test_a_hybrid_batched_product_is_within_its_bound(tmp_path):
    result = lstmconv.convert(FILES / "hybrid_batch_matmul/m.tflite", tmp_path / "m.onnx")
    assert result.verification.verdict == "within-bound"


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_quantize_linear_takes_ties_to_even(suffix, tmp_path):
    (target,) = lstmconv.convert(FILES / "quantize_ties/m.onnx", tmp_path / f"m{suffix}").files
    assert_same(results(target, np.zeros(6, "float32")), [[0, 2, 2, 0, -2, -2]])


@pytest.mark.parametrize("file", sorted(path.name for path in (FILES / "spec").iterdir()))
def test_a_corner_of_a_format_is_read_as_its_runtime_does_or_refused(file, tmp_path):
    source, target = (
        FILES / "spec" / file,
        tmp_path / ("m.tflite" if file.endswith("onnx") else "m.onnx"),
    )
    if file in REFUSED:
        with pytest.raises(lstmconv.UnsupportedError, match=REFUSED[file]):
            lstmconv.convert(source, target)
        return
    result = lstmconv.convert(source, target)
    shapes = ([n if isinstance(n, int) else 2 for n in each.shape] for each in result.inputs)
    arrays = [normal(*shape, seed=k) for k, shape in enumerate(shapes)]
    assert_same(runtime(target)(*arrays), source_runtime("spec", file)(*arrays))


def test_an_input_with_a_default_is_noted_and_can_be_set(tmp_path):
    source = FILES / "spec/input_with_default.onnx"
    assert "'h0'" in lstmconv.convert(source, tmp_path / "m.tflite").notes[0]
    result = lstmconv.convert(source, tmp_path / "m.tflite", constants={"h0": [1, 2, 3]})
    assert_same(LiteRt(result.files[0])(np.zeros((2, 3))), [[[1, 2, 3]] * 2])


def test_an_integer_power_stays_exact_under_a_float_exponent(tmp_path):
    graph = "(int64[3] x) => (int64[3] y) { y = Pow(x, two) }"
    source, x = (
        onnx_file(tmp_path / "a.onnx", graph, two=np.float32(2)),
        np.int64([4097, 10001, 46339]),
    )
    (target,) = lstmconv.convert(source, tmp_path / "m.onnx").files
    assert OnnxRuntime(target)(x)[0].tolist() == (x * x).tolist()


@pytest.mark.parametrize("operator", ["Gather", "GatherElements", "GatherND"])
def test_an_index_that_is_computed_from_a_size_may_be_negative(operator, tmp_path):
    graph = f"(float[t] x) => (float[] y) {{ n = Shape(x) k = Sub(one, n) y = {operator}(x, k) }}"
    source = onnx_file(tmp_path / "a.onnx", graph, one=np.int64([1]))
    (target,) = lstmconv.convert(source, tmp_path / "m.tflite").files
    assert LiteRt(target)(np.float32([10, 20, 30, 40]))[0] == 20


READS_AT_K = {
    "element": "part = Gather(x, k)",
    "from": "part = Slice(x, k, far)",
    "up_to": "part = Slice(x, zero, k)",
    "window": "end = Add(k, two) part = Slice(x, k, end)",
    "scatter": "part = ScatterElements(x, k, seven)",
    "scatter_nd": "at = Unsqueeze(k, zero) part = ScatterND(x, at, seven)",
}


def check_loop(tmp_path, suffix, body, size=5):
    """The body makes a `part` on trip `i`, for each element of x."""
    graph = f"""(float[{size}] x) => (float[{size}] y) {{
        n = Shape(x) trips = Squeeze(n)
        y = Loop(trips, "") <body = body (int64 i, bool on) => (bool still, float sum) {{
            still = Identity(on) {body} sum = ReduceSum<keepdims=0>(part)
        }}>
    }}"""
    numbers = {name: np.int64([n]) for n, name in enumerate(["zero", "one", "two"])}
    numbers["far"] = np.int64([99])
    source = onnx_file(tmp_path / "a.onnx", graph, seven=np.float32([7]), **numbers)
    (target,) = lstmconv.convert(source, tmp_path / f"m{suffix}").files
    x = np.float32([1, 20, 300, 4000, 50000])
    assert_same(results(target, x), OnnxRuntime(source)(x))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("index", ["Sub(two, i)", "Sub(i, two)", "Add(i, zero)"])
@pytest.mark.parametrize("read", READS_AT_K.values(), ids=READS_AT_K)
def test_a_counted_index_may_wrap_around_or_be_clamped(read, index, suffix, tmp_path):
    check_loop(tmp_path, suffix, f"k = {index} {read}")


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
@pytest.mark.parametrize("read", READS_AT_K)
def test_a_counted_index_may_wrap_around_a_dynamic_axis(read, suffix, tmp_path):
    check_loop(tmp_path, suffix, f"k = Sub(zero, i) {READS_AT_K[read]}", size="t")


def test_a_dilated_window_whose_stop_passes_the_end_has_a_fixed_size(tmp_path):
    graph = """(float[6] x) => (float[4, 2] y) {
        y = Loop(trips, "") <body = body (int64 i, bool on) => (bool still, float[2] part) {
            still = Identity(on) k = Add(i, zero) end = Add(k, four)
            part = Slice(x, k, end, zero, two)
        }>
    }"""
    numbers = {"zero": np.int64([0]), "two": np.int64([2]), "four": np.int64([4])}
    source = onnx_file(tmp_path / "a.onnx", graph, trips=4, **numbers)
    (target,) = lstmconv.convert(source, tmp_path / "m.tflite").files
    (y,) = LiteRt(target)(np.arange(6, dtype=np.float32))
    assert y.tolist() == [[0, 2], [1, 3], [2, 4], [3, 5]]


def test_a_strided_window_that_the_data_moves_keeps_its_stop(tmp_path):
    graph = """(float[6] x, bool[1] shifts) => (float[3] y) {
        found = NonZero(shifts) n = Shape<start=1>(found) back = Mul(n, two)
        y = Loop(trips, "") <body = body (int64 i, bool on) => (bool still, float sum) {
            still = Identity(on) k = Sub(i, back) end = Add(k, two)
            part = Slice(x, k, end, zero, two) sum = ReduceSum<keepdims=0>(part)
        }>
    }"""
    source = onnx_file(tmp_path / "a.onnx", graph, trips=3, zero=np.int64([0]), two=np.int64([2]))
    inputs = {"x": np.arange(1, 7, dtype=np.float32), "shifts": np.array([True])}
    (y,) = lstmconv.run(source, inputs).values()
    assert y.tolist() == [0, 0, 1]


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
@pytest.mark.parametrize("size", [5, "t"])
def test_a_slice_that_a_branch_keeps_on_its_axis_has_a_fixed_size(size, suffix, tmp_path):
    body = """end = Add(i, zero) k = Sub(i, one) later = Greater(i, zero)
        part = If(later) <
            then_branch = a () => (float[] p) { previous = Slice(x, k, end) p = Mul(previous, x) },
            else_branch = b () => (float[] q) { q = Neg(x) }
        >"""
    check_loop(tmp_path, suffix, body, size)
