import json
import os
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

import lstmconv
from lstmconv.cli import app
from tests.verification.models import streamer, tagger, written

HOSTILE = "</td><script>alert(1)</script>\x1b[2J"


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture
def right(tmp_path):
    return written(tagger(cell_clip=1), tmp_path / "right.tflite")


@pytest.fixture
def wrong(tmp_path):
    return written(tagger(), tmp_path / "wrong.onnx")


def test_verify_exits_with_the_verdict(right, wrong):
    assert run("verify", right, right).stdout.startswith("equivalent")
    result = run("verify", right, wrong)
    assert result.exit_code == 1
    assert "why   matches without the cell clip" in result.stdout
    assert run("verify", right, wrong.with_name("missing.onnx")).exit_code == 2


def test_verify_takes_the_options_that_change_the_reference(right, wrong):
    result = run("verify", right, wrong, "--drop-cell-clip", "--json")
    document = json.loads(result.stdout)
    assert (result.exit_code, document["schema"], document["verdict"]) == (0, 1, "within-bound")
    assert document["max_error"] < 1e-5
    assert {check["purpose"] for check in document["checks"]} == {"gate", "drift", "executor"}


def test_a_failure_is_saved_and_replayed(right, wrong, tmp_path):
    saved = tmp_path / "failing.npz"
    first = json.loads(run("verify", right, wrong, "--save-inputs", saved, "--json").stdout)
    again = json.loads(run("verify", right, wrong, "--inputs", saved, "--json").stdout)
    assert again["diagnosis"] == first["diagnosis"] | {"probe": "given inputs"}


def test_the_report_is_one_page_in_which_names_stay_text(tmp_path):
    model = streamer(("x", "h", "c", HOSTILE, "hn", "cn"))
    source, report = written(model, tmp_path / "m.onnx"), tmp_path / "report.html"
    lstmconv.convert(source, tmp_path / "m.tflite", report=report)
    tags, attributes, texts = [], set(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, pairs: (tags.append(tag), attributes.update(dict(pairs)))
    parser.handle_data = texts.append
    parser.feed(report.read_text("utf-8"))
    assert "script" not in tags
    assert not attributes & {"src", "href"}
    assert tags.count("svg") == 2
    assert {"equivalent", HOSTILE, "lstm0: 4 units, initial state"} <= set(texts)


def test_roundtrip_goes_on_past_a_bad_model(right, tmp_path):
    folder = tmp_path / "models"
    (folder / "deep").mkdir(parents=True)
    shutil.copy(right, folder / "deep" / "GOOD.TFLITE")
    (folder / ("bad&.onnx" if os.name == "nt" else "bad\x1b&.onnx")).write_bytes(b"not a model")
    (folder / "notes.txt").write_text("not looked at")
    result = run("roundtrip", folder, "--json", "--junit", tmp_path / "out.xml")
    trips = json.loads(result.stdout)["trips"]
    assert result.exit_code == 2
    assert [(trip["via"], trip["outcome"]) for trip in trips] == [
        (None, "invalid"),
        ("onnx", "equivalent"),
        ("nnapi", "equivalent"),
    ]
    assert trips[2]["notes"][0].startswith("dynamic axes were fixed")
    suite = ElementTree.parse(tmp_path / "out.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["3", "0", "1"]
    assert "this is not an ONNX, TFLite or NNAPI model" in suite.find("testcase/error").text


def test_roundtrip_fails_on_a_difference_and_skips_options_that_do_not_apply(wrong):
    result = run("roundtrip", wrong, "--via=tflite", "--set=rate=8", "--atol=0", "--rtol=0")
    assert result.exit_code == 1
    assert result.stdout.endswith("1 different\n")


def test_roundtrip_of_nothing_is_a_usage_error(tmp_path):
    with pytest.raises(lstmconv.UsageError, match="no model was found"):
        lstmconv.roundtrip(tmp_path)
