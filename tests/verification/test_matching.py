"""Pairs that differ only where no probe goes, and pairs that differ only in form."""

import numpy as np
import pytest

import lstmconv
from tests.support import OnnxRuntime, normal, onnx_file

WEIGHTS = {
    "W": normal(1, 16, 4, scale=0.5),
    "R": normal(1, 16, 4, seed=1, scale=0.5),
    "M": normal(4, 4, seed=2, scale=0.5),
    "N": normal(4, 4, seed=3, scale=0.5),
    "wide": normal(4, 256),
    "tall": normal(256, 4, scale=0.1),
    "kernel": normal(4, 4, 3, scale=0.3),
    "near_mask": np.float32([-1e9, -1e9, 0, 40]),
    "far_mask": np.float32([-1e9, -1e9, 0, 400]),
    "stops": np.arange(500, 512),
    "others": np.int64([*range(500, 505), 777, *range(506, 511), 511]),
    "squares": np.int64([-1, 1, 1, 2, 2]),
    "table": normal(1000, 4),
}
NUMBERS = {
    f"{kind}{str(number).replace('.', '_').replace('-', 'm')}": dtype(number)
    for kind, dtype in (("f", np.float32), ("i", np.int64), ("v", lambda n: np.int64([n])))
    for number in (-1, 0, 0.5, 1, 1.7, 2, 3, 4, 40, 300, 511, 512, 999, 8000)
}
LAYER = 'y, "" = LSTM<hidden_size=4>(z, W, R)'
SEQUENCE, TOKENS = "float[T, 1, 4] x", "int64[T, 1] x"


def pair(folder, inputs, template, *fillings, output="float[T, 1, 1, 4] y"):
    def file(k, filling):
        body = template.replace("@", filling)
        used = {name: x for name, x in (WEIGHTS | NUMBERS).items() if name in body}
        return onnx_file(folder / f"{k}.onnx", f"({inputs}) => ({output}) {{ {body} }}", **used)

    return [file(*each) for each in enumerate(fillings)]


POSITIONS = f"""s = Shape(x) n = Gather(s, i0) p = Range(i0, n, i1) q = Min(p, @)
    e = Gather(table, q) u = Unsqueeze(e, v1) z = Add(x, u) {LAYER}"""
COUNTED = """z = Loop<body = b (int64 t, bool go, float[T, 1, 4] a) => (bool on, float[T, 1, 4] r) {
    on = Identity(go) m = MatMul(a, M) @ }>(i3, "", x) """
# The inputs, the graph, and what each model has in the place of @.
DIFFERENT = {
    "a branch that one integer opens": (
        f"{SEQUENCE}, int64 rate",
        f"""low = Equal(rate, i8000) z = If<then_branch = a () => (float[T, 1, 4] r) {{ r = @(x) }},
            else_branch = b () => (float[T, 1, 4] r) {{ r = Neg(x) }}>(low) {LAYER}""",
        ("Abs", "Relu"),
    ),
    "a clamp on positions": (SEQUENCE, POSITIONS, ("i511", "i999")),
    "a limit on the length": (
        SEQUENCE,
        'z = @ "", h = LSTM<hidden_size=4>(z, W, R) y = Unsqueeze(h, v0)',
        ("Identity(x)", "Slice(x, v0, v300, v0)"),
    ),
    "padding that shows at some lengths": (
        SEQUENCE,
        f"""a = Transpose<perm=[1, 2, 0]>(x) b = Conv<strides=[5], auto_pad="@">(a, kernel)
            z = Transpose<perm=[2, 0, 1]>(b) {LAYER}""",
        ("SAME_UPPER", "SAME_LOWER"),
    ),
    "a token remapped": (
        TOKENS,
        f"@ z = Gather(table, t) {LAYER}",
        ("t = Identity(x)", "c = Equal(x, i300) t = Where(c, i1, x)"),
    ),
    "another row for unknown tokens": (
        TOKENS,
        f"c = Greater(x, i999) t = Where(c, @, x) z = Gather(table, t) {LAYER}",
        ("i1", "i2"),
    ),
    "an epsilon": (
        SEQUENCE,
        f"g = Gather(table, i0) z = LayerNormalization<epsilon=@>(x, g) {LAYER}",
        ("1e-12", "1e-7"),
    ),
    "a mask of any zero, or of all": (
        SEQUENCE,
        f"""a = Abs(x) b = Reduce@(a, vm1) c = Equal(b, f0) d = Add(x, f1)
            z = Where(c, f0, d) {LAYER}""",
        ("Max", "Min"),
    ),
    "NaN that only one replaces": (
        SEQUENCE,
        f"@ {LAYER}",
        ("c = IsNaN(x) z = Where(c, f0, x)", "z = Identity(x)"),
    ),
    "a strict comparison": (
        SEQUENCE,
        f"c = @(x, f0_5) z = Where(c, x, f3) {LAYER}",
        ("Less", "LessOrEqual"),
    ),
    "a large number at one sample rate": (
        f"{SEQUENCE}, int64 rate",
        f"c = Equal(rate, i8000) a = @ z = Where(c, a, x) {LAYER}",
        ("Relu(x)", "Clip(x, f0, f40)"),
    ),
    "two integers at once": (
        f"{SEQUENCE}, int64 rate, int64 mode",
        f"c = Equal(rate, i8000) d = Equal(mode, i300) e = And(c, d) n = Neg(x) z = @ {LAYER}",
        ("Identity(x)", "Where(e, n, x)"),
    ),
    "a narrow window": (
        SEQUENCE,
        f"c = Greater(x, f511) d = Less(x, f512) e = And(c, d) z = @ {LAYER}",
        ("Identity(x)", "Where(e, fm1, x)"),
    ),
    "one entry of a mask": (
        SEQUENCE,
        f"a = Add(x, @) z = Softmax(a) {LAYER}",
        ("near_mask", "far_mask"),
    ),
    "one of many stop words": (
        TOKENS,
        f"""c = Equal(x, @) n = Cast<to=7>(c) m = ReduceMax(n, vm1) t = Add(x, m)
            z = Gather(table, t) {LAYER}""",
        ("stops", "others"),
    ),
    "one trip of a loop": (
        SEQUENCE,
        f"s = Shape(x) n = Gather(s, i0) {COUNTED.replace('(i3', '(n')} {LAYER}",
        ("r = Sin(a)", "k = Sin(a) c = Equal(t, i300) r = Where(c, m, k)"),
    ),
    "a clip behind an operator that only onnxruntime has": (
        SEQUENCE,
        f"a = Reshape(x, squares) e = Det(a) b = Add(x, e) z = @ {LAYER}",
        ("Relu(b)", "Clip(b, f0, f40)"),
    ),
    "a clip inside a loop": (SEQUENCE, COUNTED + LAYER, ("r = Relu(m)", "r = Clip(m, f0, f40)")),
}
SAME = {
    "a sum in another order": (
        SEQUENCE,
        f"m = MatMul(x, M) n = MatMul(x, N) t = Tanh(m) @ {LAYER}",
        ("a = Add(x, t) z = Add(a, n)", "a = Add(n, t) z = Add(x, a)"),
    ),
    "a softmax that is shifted first": (
        SEQUENCE,
        f"@ z = Softmax(a) {LAYER}",
        ("a = Identity(x)", "m = ReduceMax(x, vm1) a = Sub(x, m)"),
    ),
    "a tanh by way of the sigmoid": (
        SEQUENCE,
        f"@ {LAYER}",
        ("z = Tanh(x)", "a = Mul(x, f2) b = Sigmoid(a) c = Mul(b, f2) z = Sub(c, f1)"),
    ),
    "a ReLU by way of a mask": (
        SEQUENCE,
        f"a = MatMul(x, M) @ {LAYER}",
        ("z = Relu(a)", "c = Less(f0, a) m = Cast<to=1>(c) z = Mul(a, m)"),
    ),
    "a clip that a sigmoid never reaches": (
        SEQUENCE,
        f"a = Sigmoid(x) z = @ {LAYER}",
        ("Identity(a)", "Clip(a, fm1, f2)"),
    ),
    "another form inside a loop": (
        SEQUENCE,
        COUNTED + LAYER,
        ("r = Abs(m)", "n = Neg(m) r = Max(n, m)"),
    ),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_a_difference_that_no_probe_meets_is_shown(name, tmp_path):
    inputs, template, fillings = DIFFERENT[name]
    files = pair(tmp_path, inputs, template, *fillings, output="float[S, 1, 1, 4] y")
    found = lstmconv.verify(*files)
    assert (found.verdict, found.regions) == ("different", None)
    call = [stack[-1, ...] for stack in found.failing_inputs.values()]
    (a,), (b,) = (OnnxRuntime(file, checked=False)(*call) for file in files)
    assert not np.allclose(a, b, atol=1e-6)


@pytest.mark.parametrize("name", SAME)
def test_a_difference_in_form_is_counted(name, tmp_path):
    inputs, template, fillings = SAME[name]
    found = lstmconv.verify(*pair(tmp_path, inputs, template, *fillings))
    assert (found.verdict, found.regions) == ("equivalent", 1)
    assert found.graph_summary == "1 region differs in form, and agrees when tried alone"


def test_a_difference_that_no_input_reaches_is_inconclusive(command, tmp_path):
    template = f"a = Sin(x) b = Cos(x) c = Add(a, b) z = @ {LAYER}"  # which stays below 1.42
    a, b = pair(tmp_path, SEQUENCE, template, "Identity(c)", "Min(c, f1_7)")
    result = command("verify", a, b)
    assert result.exit_code == 1
    assert result.stdout.startswith("inconclusive: ") and "Clip(high=1.7" in result.stdout
    assert lstmconv.verify(a, b, atol=1e-5).verdict == "within-bound"


def test_every_branch_runs_on_the_real_runtimes(tmp_path):
    inputs, template, _ = DIFFERENT["a branch that one integer opens"]
    (source,) = pair(tmp_path, inputs, template, "Abs")
    report = tmp_path / "report.html"
    found = lstmconv.convert(source, tmp_path / "m.tflite", report=report).verification
    assert (found.verdict, found.notes) == ("equivalent", ())
    assert "a branch of" in report.read_text("utf-8")


def test_a_branch_that_nothing_takes_gets_a_note(tmp_path):
    template = f"""a = Sin(x) m = ReduceMax<keepdims=0>(a) c = Less(m, f2)
        z = If<then_branch = t () => (float[T, 1, 4] r) {{ r = Abs(x) }},
        else_branch = e () => (float[T, 1, 4] r) {{ r = Neg(x) }}>(c) {LAYER}"""
    found = lstmconv.verify(*pair(tmp_path, SEQUENCE, template, "", ""))
    assert [note.code for note in found.diagnostics] == ["branches-not-run"]


@pytest.mark.parametrize("precision", ["float16", "int8"])
@pytest.mark.parametrize(("slope", "verdict"), [(0.2, "within-bound"), (0.17, "different")])
def test_rounding_noise_hides_no_wrong_activation(precision, slope, verdict, tmp_path):
    template = f"a = MatMul(x, wide) b = HardSigmoid<alpha=@>(a) z = MatMul(b, tall) {LAYER}"
    a, b = pair(tmp_path, "float[12, 1, 4] x", template, "0.2", str(slope))
    options = (
        {"calibration": normal(100, 12, 1, 4), "float_io": True} if precision == "int8" else {}
    )
    lstmconv.convert(b, tmp_path / "b.tflite", quantize=precision, verify=False, **options)
    assert lstmconv.verify(a, tmp_path / "b.tflite").verdict == verdict


def test_a_range_that_reaches_past_a_lost_clip_does_not_excuse_it(tmp_path):
    template = f"a = MatMul(x, wide) b = @ z = MatMul(b, tall) {LAYER}"
    a, b = pair(tmp_path, "float[12, 1, 4] x", template, "Clip(a, f0, f4)", "Relu(a)")
    options = {"calibration": normal(100, 12, 1, 4), "float_io": True, "verify": False}
    for source, verdict in ((a, "within-bound"), (b, "different")):
        lstmconv.convert(source, tmp_path / "m.tflite", quantize="int8", **options)
        assert lstmconv.verify(a, tmp_path / "m.tflite").verdict == verdict


def test_a_long_sequence_runs_whatever_the_precision(tmp_path):
    (source,) = pair(tmp_path, SEQUENCE, f"z = MatMul(x, M) {LAYER}", "")
    report = tmp_path / "report.html"
    lstmconv.convert(source, tmp_path / "m.tflite", quantize="float16", report=report)
    assert "; long" in report.read_text("utf-8")
