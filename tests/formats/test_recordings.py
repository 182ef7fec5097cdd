"""Tables and audio, cut into a model's windows."""

import json
import shlex
import wave
from dataclasses import replace

import numpy as np
import pytest
import soundfile

import lstmconv
from lstmconv.diagnostics import Diagnostics
from lstmconv.formats.dataset import TO_CALIBRATE, Request, read_dataset
from lstmconv.formats.recordings.table import read_table
from lstmconv.pipeline.adapting import adapt
from lstmconv.pipeline.calibrating import read_calibration
from lstmconv.pipeline.loading import load
from lstmconv.pipeline.options import Options
from tests.support import loaded, normal, onnx_file, opened

ROWS = np.round(normal(30, 3).astype(float) * [1, 10, 1] + [0, 1000, 0], 2)
AUDIO = np.round(normal(100, scale=20)) / 128
WEIGHTS = {"w": normal(1, 8, 3, scale=0.002), "r": normal(1, 8, 2)}
GRAPHS = {
    "window": """(float[1, 4, 3] x) => (float[1, 1, 2] y) {
        t = Transpose<perm = [1, 0, 2]>(x)  s, y = LSTM<hidden_size = 2>(t, w, r) }""",
    "time-major": """(float[4, 1, 3] x) => (float[4, 1, 1, 2] y) {
        y = LSTM<hidden_size = 2>(x, w, r) }""",
    "batch": "(float[4, 2, 3] x) => (float[4, 1, 2, 2] y) { y = LSTM<hidden_size = 2>(x, w, r) }",
    "dynamic": "(float[T, 1, 3] x) => (float[T, 1, 1, 2] y) { y = LSTM<hidden_size = 2>(x, w, r) }",
    "frame": """(float[1, 1, 3] x, float[1, 1, 2] h, float[1, 1, 2] c)
        => (float[1, 1, 1, 2] y, float[1, 1, 2] h_out, float[1, 1, 2] c_out) {
        y, h_out, c_out = LSTM<hidden_size = 2>(x, w, r, , , h, c) }""",
    "audio": "(float[1, 40] x) => (float[1, 40] y) { y = Tanh(x) }",
    "int16": "(int16[1, 40] x) => (float[1, 40] y) { y = Cast<to = 1>(x) }",
}


@pytest.fixture
def model(tmp_path):
    def write(name):
        weights = WEIGHTS if "LSTM" in GRAPHS[name] else {}
        return onnx_file(tmp_path / f"{name}.onnx", GRAPHS[name], **weights)

    return write


def text(rows=ROWS, header="a,b,c", cell="{:.2f}", before=""):
    lines = (before.format(k) + ",".join(map(cell.format, row)) for k, row in enumerate(rows))
    return "\n".join([header] * bool(header) + [*lines, ""])


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read(path, source, metadata=None, **options):
    model, notes = replace(loaded(source), metadata=metadata or {}), Diagnostics()
    data = read_dataset(path, Request(model=model, state=model.state_pairs, **options), notes)
    return [batch["x"] for batch in data.batches], " ".join(notes.texts)


def windows(rows, length, hop=1):
    return np.float32([rows[k : k + length] for k in range(0, len(rows) - length + 1, hop)])


GERMAN = str.maketrans(",.", ";,")
SAVED = {
    "clean": text(),
    "no header": text(header=""),
    "decimal commas": text().translate(GERMAN),
    "decimal commas and no header": text(header="").translate(GERMAN),
    "tabs": text().replace(",", "\t"),
    "spaces": text(header="").replace(",", " "),
    "a byte-order mark": text().encode("utf-8-sig"),
    "Unicode text": text().replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "Windows-1252": text(header="°C,b,c").encode("cp1252"),
    "a title": "Station 7, May\nExported,2024,\n\n" + text(),
    "units": text(header="a,b,c\nK,hPa,m"),
    "some units": text(header="a,b,c\n°C,,"),
    "a minus sign": text().replace("-", "\u2212"),
    "a row of totals": text(np.r_[ROWS, ROWS.sum(0)[None]]),
    "rows of summaries": text(header="day,a,b,c", before="{:02}.01.2024,")
    + "Total,1,2,3\nMax,4,5,6",
    "a numbered header": text(header="0,1,2"),
    "numbered columns and dates": text(header="day,0,1,2", before="2024-01-{:02},"),
    "numbered columns and classes": text(header="kind,0,1,2", before="average,"),
    "years as names": text(header="day,2022,2023,2024", before="2024-01-{:02},"),
    "an empty column": text(header="remark,a,b,c", before=","),
    "empty rows": text().replace("\n", "\n\n,,\n", 9),
    "dates": text(header="day,a,b,c", before="{:02}.01.2024,"),
    "CRLF": text().replace("\n", "\r\n"),
    "quotes": text(cell='"{:.2f}"'),
    "thousands": text(cell='"{:,.2f}"'),
    "an index": text(header=",a,b,c", before="{},"),
    "an index without a cell": text(before="{},"),
    "an index and numbered columns": text(header=",0,1,2", before="{},"),
    "a stated separator": "sep=;\n" + text().replace(",", ";"),
    "a delimiter at the end": text().replace("\n", ",\n"),
}


@pytest.mark.parametrize("form", SAVED)
def test_tables_as_people_save_them_give_the_same_windows(form, model, tmp_path):
    (found,), _ = read(saved(tmp_path / "t.csv", SAVED[form]), model("window"))
    np.testing.assert_array_equal(found, windows(ROWS, 4)[:, None], strict=True)


@pytest.mark.parametrize(
    "content",
    [
        SAVED["units"],
        "Station,May,June\n\n" + text(),
        text(header="0,a,b,c", before="{},") + ",{},{},{}".format(*ROWS.sum(0)),
    ],
)
def test_columns_are_found_by_name_among_titles_units_and_totals(content, model, tmp_path):
    (found,), _ = read(saved(tmp_path / "t.csv", content), model("window"), columns="a,b,c")
    np.testing.assert_array_equal(found, windows(ROWS, 4)[:, None], strict=True)


@pytest.mark.parametrize(
    ("content", "numbers"),
    [
        ("day,a\nMon,1\nTue,5\nWed,2\nThu,7\nFri,3\nSumme,18\n", [1, 5, 2, 7, 3]),
        ("a\n1\n-1\n2\n-2\n1\n1\n", [1, -1, 2, -2, 1, 1]),
        ("month;a\n01.2024;1,234\n02.2024;1,5\n", [1.234, 1.5]),
        ("2024-01-01,0\n2024-01-02,0.5\n", [0, 0.5]),
        ("0,1,label\n0.5,0.5,1\n0.5,0.5,0\n", [1, 0]),
    ],
)
def test_the_last_column_has_the_right_numbers(content, numbers, tmp_path):
    assert read_table(saved(tmp_path / "t.csv", content)).columns[-1].values().tolist() == numbers


def test_one_column_may_have_decimal_commas(model, tmp_path):
    content = text(windows(AUDIO, 1), "level", "{:.7f}").replace(".", ",")
    (found,), _ = read(saved(tmp_path / "t.csv", content), model("audio"), hop=40)
    np.testing.assert_array_equal(found[:, 0], windows(AUDIO, 40, 40))


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("window", {"hop": 4}, windows(ROWS, 4, 4)[:, None]),
        ("window", {"columns": "c,1,b"}, windows(ROWS[:, [2, 0, 1]], 4)[:, None]),
        ("time-major", {}, windows(ROWS, 4)[:, :, None]),
        ("batch", {}, windows(ROWS, 4)[:26].reshape(13, 2, 4, 3).swapaxes(1, 2)),
        ("dynamic", {}, windows(ROWS, 30)[:, :, None]),
        ("dynamic", {"hop": 10}, windows(ROWS, 10, 10)[:, :, None]),
        ("frame", {}, windows(ROWS, 1)[:, None]),
    ],
)
def test_windows_follow_the_model(name, options, expected, model, tmp_path):
    (found,), _ = read(saved(tmp_path / "t.csv", text()), model(name), **options)
    np.testing.assert_array_equal(found, expected, strict=True)


def test_a_row_of_numbered_columns_is_a_whole_window(model, tmp_path):
    content = text(ROWS[:28].reshape(7, 12), ",".join(f"v{k}" for k in range(12)))
    (found,), _ = read(saved(tmp_path / "t.csv", content), model("window"))
    np.testing.assert_array_equal(found[:, 0], windows(ROWS, 4, 4))


def test_what_is_dropped_gets_a_note(model, tmp_path):
    _, notes = read(saved(tmp_path / "t.csv", SAVED["dates"]), model("window"), hop=4)
    assert "ignoring 'day'" in notes and "ignoring 2 rows" in notes
    for form, note in {"empty rows": "empty rows", "an empty column": "'remark'"}.items():
        assert note in read(saved(tmp_path / "t.csv", SAVED[form]), model("window"))[1]


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ("a,b,c\n" + "1,2,3\n" * 5 + "1,,3\n", "column 'b' has a gap on line 7"),
        ("a,b,c\n1,NaN,3\n" + "1,2,3\n" * 5, "column 'b' has a gap on line 2"),
        ("1,2x,3\n" + "1,2,3\n" * 5, "column 2 holds '2x', which is no number, on line 1"),
        ("a;b;c\n" + "1,234;2;3\n" * 5, "'1,234' on line 2 may be 1.234 or 1234"),
        ("a;b;c\n" + "1,5;2;3\n" * 5 + "1.5;2;3\n", "holds '1.5'"),
        ("a,b,c\n" + "1,2,3\n" * 5 + "1,2,3,4\n", "line 7 has 4 cells"),
        ("a,b,c\n1,2,3\n", "it has 1 rows, and one window takes 4"),
        ("a,b\n" + "1,2\n" * 5, "takes 3 features, and the table has 2"),
        ("a,b,c\n" + "7,2,3,5\n" * 5, "the rows have 4 cells, and the header has 3"),
        ("0,1,2\n" + "7,2,3\n" * 5, "line 1 holds 0, 1, 2, which may be data or a header"),
        ("0\n" + "0.5\n" * 5, "line 1 holds 0, which may be data or a header"),
        ("t,a,b,c\n" + "1,2,45%,3\n" * 5, "takes 3 features, and the table has 4"),
        ("a,b,c\n" + "1,,3\n" * 5, "column 'b' holds nothing"),
        ("", "no numbers"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_place(content, why, model, tmp_path):
    with pytest.raises(lstmconv.UsageError, match=why) as raised:
        read(saved(tmp_path / "t.csv", content), model("window"))
    assert raised.value.problems[0].at.endswith("t.csv")


def test_the_hint_for_too_many_columns_works_when_pasted(model, command, tmp_path):
    saved(tmp_path / "t.csv", text(header="time,a,b b,c", before="{},"))
    line = "verify", model("window"), model("window"), "--inputs", "t.csv"
    hint = json.loads(command(*line, "--json").stdout)["error"]["problems"][0]["hint"]
    assert hint.startswith("--columns 'a,b b,c', ")
    assert "over 27 samples" in command(*line, *shlex.split(hint.partition(", ")[0])).stdout


def test_a_table_converts_to_the_same_bytes_as_its_windows(model, tmp_path):
    options = {"format": "tflite", "quantize": "int8", "verify": False}
    table = saved(tmp_path / "t.tsv", SAVED["Unicode text"])
    forms = table, windows(ROWS, 4)
    assert (
        len({lstmconv.convert(model("window"), calibration=x, **options).data for x in forms}) == 1
    )


def test_each_file_is_a_run_of_its_own(model, tmp_path):
    for k in range(3):
        saved(tmp_path / "data" / f"{k}.csv", text(ROWS[10 * k : 10 * k + 10]))
    (found,), _ = read(tmp_path / "data", model("window"))
    assert len(found) == 3 * 7
    options = Options.of({"quantize": "int8", "calibration": tmp_path / "data"})
    reference = adapt(load(opened(model("frame"))), options, None, Diagnostics())
    calibration = read_calibration(reference, reference.model, Diagnostics())
    assert [*map(len, calibration.runs)] == [10, 10, 4, 24]  # the last joins the others
    assert [len(batch["x"]) for batch in calibration.held_out] == [6]


def test_a_long_table_gives_a_bounded_and_even_choice(model, tmp_path):
    path = saved(tmp_path / "t.csv", text(np.arange(104).repeat(3).reshape(-1, 3)))
    budget = replace(TO_CALIBRATE, windows=5, calls=16, stretch=8)
    (found,), notes = read(path, model("window"), budget=budget)
    assert found[:, 0, 0, 0].tolist() == [0, 25, 50, 75, 100] and "5 of the 101" in notes
    runs, _ = read(path, model("frame"), budget=budget)
    assert [run[:, 0, 0, 0].tolist() for run in runs] == [[*range(8)], [*range(96, 104)]]


@pytest.mark.parametrize(
    ("name", "options"),
    [("window", {}), ("time-major", {"hop": 3}), ("frame", {}), ("dynamic", {"stream": 1})],
)
def test_expected_rows_line_up_with_the_windows(name, options, model, tmp_path):
    source, table = model(name), saved(tmp_path / "t.csv", text())
    session = lstmconv.Session(source)
    (calls,), _ = read(table, source, hop=options.get("hop"))
    outputs = np.reshape([session({"x": call})["y"] for call in calls], (-1, 2))
    layouts = [outputs, *[np.pad(outputs, [(3, 0), (0, 0)])] * (name == "window")]
    for rows in layouts:
        for error, verdict in [(0, "equivalent"), (0.1, "different")]:
            expected = saved(tmp_path / "y.csv", text(rows + error, "p,q", "{:.9f}"))
            target = lstmconv.convert(
                source, format="onnx", verify=False, stream=options.get("stream")
            )
            found = lstmconv.verify(source, target.data, inputs=table, expected=expected, **options)
            assert found.verdict == verdict, found.diagnosis
    with pytest.raises(lstmconv.UsageError, match="it has 5 rows of 2"):
        lstmconv.verify(source, source, inputs=table, expected=saved(expected, text(rows[:5], "")))


def test_run_takes_a_table_of_one_window(model, tmp_path):
    source = model("window")
    found = lstmconv.run(source, saved(tmp_path / "t.csv", text(ROWS[:4])))
    np.testing.assert_equal(found, lstmconv.run(source, ROWS[:4]))
    with pytest.raises(lstmconv.UsageError, match="27 windows"):
        lstmconv.run(source, saved(tmp_path / "t.csv", text()))
    with pytest.raises(lstmconv.UsageError, match="it has 5 rows, and one window takes 4"):
        lstmconv.run(source, saved(tmp_path / "t.csv", text(ROWS[:5])), hop=4)


@pytest.mark.parametrize("container", ["WAV", "WAVEX"])
@pytest.mark.parametrize("kind", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
def test_every_kind_of_wav_gives_the_same_numbers(kind, container, model, tmp_path):
    with soundfile.SoundFile(tmp_path / "a.wav", "w", 8000, 1, kind, format=container) as file:
        file.title = "a further chunk"
        file.write(np.int16(AUDIO * 2**15) if "PCM" in kind else AUDIO)
    (found,), _ = read(tmp_path / "a.wav", model("audio"), hop=30)
    np.testing.assert_array_equal(found[:, 0], windows(AUDIO, 40, 30))


def wav(path, audio=AUDIO, rate=8000):
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((audio.ndim, 2, rate, 0, "NONE", ""))
        file.writeframes((audio * 2**15).astype("<i2").tobytes())
    return path


def test_an_int16_input_gets_pcm_and_a_short_file_gets_silence(model, tmp_path):
    (found,), notes = read(wav(tmp_path / "a.wav", AUDIO[:30]), model("int16"), hop=40)
    assert found.ravel().tolist() == [*(AUDIO[:30] * 2**15), *[0] * 10] and "silence" in notes


def test_stereo_is_averaged_unless_a_channel_is_named(model, tmp_path):
    path = wav(tmp_path / "a.wav", np.stack([AUDIO, 0 * AUDIO], 1))
    (mixed,), notes = read(path, model("audio"), hop=40)
    (left,), _ = read(path, model("audio"), hop=40, columns="1")
    assert "averaged" in notes and left.any() and np.array_equal(2 * mixed, left)


def test_other_sample_rates_are_refused(model, tmp_path):
    path = wav(tmp_path / "data" / "a.wav")
    with pytest.raises(lstmconv.UsageError, match="8000 Hz, and the model's 'sample_rate' is 16"):
        read(path, model("audio"), {"sample_rate": "16000"})
    wav(tmp_path / "data" / "b.wav", rate=16000)
    with pytest.raises(lstmconv.UsageError, match=r"b\.wav\n.*sample rates are mixed"):
        read(path.parent, model("audio"))


def test_audio_is_refused_where_the_model_takes_features(model, tmp_path):
    with pytest.raises(lstmconv.UsageError, match="takes 3 features in each step"):
        read(wav(tmp_path / "a.wav"), model("window"))
    with pytest.raises(lstmconv.UsageError, match="cannot be read as audio"):
        read(saved(tmp_path / "b.wav", "RIFF"), model("audio"))


def test_months_beside_decimal_commas_are_no_feature(model, tmp_path):
    rows = text(header="a,b,c").translate(GERMAN).splitlines()
    months = ["month", *(f"{k % 12 + 1:02}.{2020 + k // 12}" for k in range(len(ROWS)))]
    content = "\n".join(map(";".join, zip(months, rows)))
    (found,), _ = read(saved(tmp_path / "t.csv", content), model("window"))
    np.testing.assert_array_equal(found, windows(ROWS, 4)[:, None], strict=True)
