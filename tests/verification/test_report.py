"""`--report`: what the page says, and how it looks in Chromium."""

import html
import re

import numpy as np
import pytest

import lstmconv
from lstmconv.verification.report import plot
from lstmconv.verification.report.markup import tag
from tests.support import FIXTURES, normal, onnx_file
from tests.verification.models import streamer, tagger, written

GESTURES = FIXTURES / "gestures.onnx"
LONG_NAME = "</td><script>alert(1)</script>" + "a_very_long_name" * 12
BROKEN_WORDS = """() => [...document.querySelectorAll("td, th")].flatMap(cell => {
    const walker = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT), broken = [];
    while (walker.nextNode()) for (const word of walker.currentNode.data.matchAll(/\\w+/g)) {
        const range = new Range();
        range.setStart(walker.currentNode, word.index);
        range.setEnd(walker.currentNode, word.index + word[0].length);
        if (new Set([...range.getClientRects()].map(r => r.top)).size > 1) broken.push(word[0]);
    }
    return broken;
})"""


def plain(path, width, result="Identity(x)"):
    text = f"(float[1, {width}] x) => (float[1, {width}] y) {{ y = {result} }}"
    return onnx_file(path, text, offset=normal(width, scale=0.3))


def classes(count, samples):
    def write(folder, report):
        x = normal(samples, count)
        names = np.array([f"the class with the number {k:03}" for k in range(count)])
        labels = names[np.concatenate([np.arange(count), x.argmax(1)[count:]])]
        pair = plain(folder / "a.onnx", count), plain(folder / "b.onnx", count, "Add(x, offset)")
        lstmconv.verify(*pair, inputs=x, labels=labels, report=report)

    return write


def quantized(folder, report):
    test = np.load(FIXTURES / "gestures_test.npz")
    lstmconv.convert(
        GESTURES,
        folder / "m.tflite",
        quantize="int8",
        precision={"dense0": "float32"},
        calibration=FIXTURES / "gestures_calibration.npz",
        inputs=test["x"][::15],
        labels=test["label"][::15],
        max_drop="5%",
        report=report,
    )


def clipped(folder, report):
    text = """(float[1, 3] x) => (float[1, 3] y) {
        q = QuantizeLinear(x, step, zero)  y = DequantizeLinear(q, step, zero) }"""
    other = onnx_file(folder / "q.onnx", text, step=np.float32(0.01), zero=np.int8(0))
    x = np.tile(np.float32([0.1, 0.5, 3]), (20, 1))
    lstmconv.verify(plain(folder / "a.onnx", 3), other, inputs=x, report=report)


def narrowed(folder, report):
    lstmconv.convert(GESTURES, folder / "m.onnx", quantize="dynamic", report=report)


def regression(folder, report):
    source, x = plain(folder / "m.onnx", 2), normal(50, 2)
    lstmconv.verify(source, source, inputs=x, labels=x + 0.5, report=report)


def stream(folder, report):
    source = written(streamer(("x", "h", "c", LONG_NAME, "hn", "cn")), folder / f"{'m' * 90}.onnx")
    lstmconv.convert(source, folder / "m.tflite", report=report)


def different(folder, report):
    pair = written(tagger(cell_clip=1), folder / "a.tflite"), written(tagger(), folder / "b.onnx")
    lstmconv.verify(*pair, report=report)


def not_finite(folder, report):
    pair = plain(folder / "a.onnx", 3), plain(folder / "b.onnx", 3, "Log(x)")
    lstmconv.verify(*pair, inputs=normal(20, 3), labels=normal(20, 3, seed=1), report=report)


def other_shapes(folder, report):
    lstmconv.verify(plain(folder / "a.onnx", 3), plain(folder / "b.onnx", 4), report=report)


def deep(folder, report):
    layers = " ".join(f"m{k} = MatMul(x{k}, w{k}) x{k + 1} = Tanh(m{k})" for k in range(60))
    weights = {f"w{k}": np.linalg.qr(normal(4, 4, seed=k))[0] for k in range(60)}
    text = f"(float[1, 4] x0) => (float[1, 4] x60) {{ {layers} }}"
    source, target = onnx_file(folder / "m.onnx", text, **weights), folder / "m.tflite"
    lstmconv.convert(source, target, quantize="int16x8", calibration=normal(8, 4), verify=False)
    lstmconv.verify(source, target, inputs=normal(4, 4), report=report)


CASES = {
    **{each.__name__: each for each in (quantized, clipped, regression, stream, different)},
    **{each.__name__: each for each in (not_finite, other_shapes, deep, narrowed)},
    "two_classes": classes(2, 40),
    "many_classes": classes(100, 3000),
}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Write each case's page once."""
    folder = tmp_path_factory.mktemp("reports")

    def path_of(case):
        path = folder / case / "report.html"
        if not path.parent.exists():
            path.parent.mkdir()
            CASES[case](path.parent, path)
        return path

    return path_of


def words(path):
    body = path.read_text("utf-8").partition("<body>")[2]
    return html.unescape(" ".join(re.sub("<[^>]*>", " ", body).split()))


SAYS = {
    "quantized": [
        "Yes. The task's metric stays within the limit",
        "on 60 samples; it may worsen by 5.00%",
        "(ONNX LSTM) int8",
        "(ONNX Gemm) float32",
        "Multiply-accumulates 62,352 62,352 none",
        "Error by value",
        "x input int8",
    ],
    "clipped": ["No.", "int8 -1.28 to 1.27 0.01 0.1 to 3 46% 33.33%"],
    "narrowed": ["only generated inputs", "(ONNX Gemm) dynamic", "62,352 62,352 none"],
    "regression": ["Mean absolute error 0.5 from 0.5", "Predictions"],
    "stream": ["Yes. It computes the same function", "Error over time", LONG_NAME],
    "different": ["No.", "step 3", "matches without the cell clip", "failed", "Error over time"],
    "not_finite": ["Largest error not finite", "drawn at the edge"],
    "other_shapes": ["could not be compared", "Where it went wrong"],
    "deep": ["dense59", "int16x8", "Share of the loss", "more of the"],
    "two_classes": ["from right to wrong", "1 the class with the number 001"],
    "many_classes": ["The confusion matrix of 100 classes", "The classes that lose most"],
}


@pytest.mark.parametrize("case", CASES)
def test_the_page_is_small_and_says_what_matters(case, report):
    text = words(report(case))
    assert text.startswith("Can I ship this?")
    assert [each for each in SAYS[case] if each not in text] == []
    assert text.lower().count("largest error") == (case != "other_shapes")
    assert ("over time" in text) == (case in ("stream", "different"))
    assert report(case).stat().st_size < 150_000


def test_a_confusion_matrix_has_a_row_for_each_label(tmp_path):
    source, path = plain(tmp_path / "m.onnx", 2), tmp_path / "report.html"
    x = np.eye(2, dtype=np.float32)[[0, 0, 0, 1, 1, 1]]
    labels = np.array(["no", "no", "no", "no", "yes", "yes"])
    lstmconv.verify(source, source, inputs=x, labels=labels, report=path)
    assert "Before no yes no 3 1 yes 0 2 After no yes no 3 1 yes 0 2" in words(path)


def test_thinning_keeps_the_one_bad_call_among_many():
    errors = np.zeros(50_000)
    errors[31_337] = 1
    kept = plot.thinned(errors)
    assert 31_337 in kept and len(kept) < 1000
    outline = plot.peaks(errors, "call", "error")[-1].get("d")
    assert len(outline) < 5000 and len({*outline.split()[1::2]}) == 2


def test_text_keeps_its_place_among_elements():
    assert [*tag("p", "a", tag("b", "b"), "c", "d").itertext()] == ["a", "b", "cd"]


@pytest.mark.parametrize("case", CASES)
def test_the_page_fits_wide_and_narrow_screens_and_loads_nothing(case, report, chromium):
    url, page, events = report(case).as_uri(), chromium.new_page(), []
    page.on("request", lambda request: events.append(request.url))
    for kind in ("console", "pageerror", "dialog"):
        page.on(kind, lambda event: events.append(event))
    page.goto(url)
    for width in (1280, 760, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(BROKEN_WORDS) == []
    page.close()
    assert events == [url]
