"""Signatures, metadata and associated files, from TFLite to TFLite."""

import zipfile

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import lstmconv
from lstmconv.formats.tflite.decoder import decode
from lstmconv.formats.tflite.document import Metadata
from tests.formats.tflite.graphs import Graph, save
from tests.support import LiteRt, assert_same, normal

WEIGHTS = normal(200, 200, scale=0.1)


def layer(rows, activation):
    graph = Graph()
    product = graph.op(
        "FULLY_CONNECTED", graph.input(normal(rows, 200), f"x{rows}"), WEIGHTS, KeepNumDims=False
    )
    graph.op(activation, product, called="y")
    return graph


def entries(path):
    return {
        each.name: each.data.tobytes() for each in decode(memoryview(path.read_bytes())).metadata
    }


@pytest.fixture
def described(tmp_path):
    metadata = [
        Metadata(name, np.frombuffer(b"about", np.uint8)) for name in ("TFLITE_METADATA", "owner")
    ]
    path = save(tmp_path / "source.tflite", metadata, serving_default=layer(1, "TANH"))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.txt", "yes\nno\n")
    return path


@pytest.mark.parametrize("first", ["encode", "serving_default"])
def test_every_signature_stays_and_they_share_their_weights(first, tmp_path):
    source = save(
        tmp_path / "source.tflite", **{first: layer(1, "TANH"), "decode": layer(3, "LOGISTIC")}
    )
    result = lstmconv.convert(source, tmp_path / "m.tflite")
    assert (result.notes, len(result.verification.gates)) == ((), 2)
    assert result.files[0].stat().st_size < 1.1 * WEIGHTS.nbytes
    for key, rows in [(first, 1), ("decode", 3)]:
        runners = (
            Interpreter(str(path)).get_signature_runner(key) for path in (result.files[0], source)
        )
        assert_same(*(run(**{f"x{rows}": normal(rows, 200)}).values() for run in runners))


def test_a_shape_goes_to_the_signature_that_has_the_input(tmp_path):
    source = save(tmp_path / "source.tflite", encode=layer(1, "TANH"), decode=layer(3, "LOGISTIC"))
    (target,) = lstmconv.convert(source, tmp_path / "m.tflite", shapes={"x3": (5, 200)}).files
    shapes = [lstmconv.load(target, signature=key).inputs[0].shape for key in ("encode", "decode")]
    assert shapes == [(1, 200), (5, 200)]


def test_another_format_takes_one_signature(tmp_path):
    source = save(tmp_path / "source.tflite", encode=layer(1, "TANH"), decode=layer(3, "LOGISTIC"))
    with pytest.raises(lstmconv.UsageError, match="signature='encode'"):
        lstmconv.convert(source, tmp_path / "m.onnx")
    notes = lstmconv.convert(source, tmp_path / "m.onnx", signature="decode").notes
    assert notes == ("these signatures are not converted: 'encode'",)


def test_metadata_and_the_archive_stay(described, tmp_path):
    result = lstmconv.convert(described, tmp_path / "m.tflite")
    assert entries(result.files[0]).items() >= entries(described).items()
    assert zipfile.ZipFile(result.files[0]).read("labels.txt") == b"yes\nno\n"
    assert result.notes == ()


def test_what_describes_other_ports_is_dropped_with_a_note(described, tmp_path):
    result = lstmconv.convert(
        described, tmp_path / "m.tflite", quantize="int8", calibration=normal(8, 200)
    )
    assert "TFLITE_METADATA" not in entries(result.files[0])
    assert entries(result.files[0])["owner"] == b"about"
    assert not zipfile.is_zipfile(result.files[0])
    assert any("'TFLITE_METADATA', 'labels.txt': dropped" in note for note in result.notes)


def test_another_format_names_what_it_cannot_hold(described, tmp_path):
    (note,) = lstmconv.convert(described, tmp_path / "m.onnx").notes
    assert all(name in note for name in ("TFLITE_METADATA", "owner", "labels.txt"))


def test_the_first_graph_stays_the_first_and_inputs_drop_nothing(tmp_path):
    graphs = {"encode": layer(1, "TANH"), "serving_default": layer(3, "LOGISTIC")}
    source, x = save(tmp_path / "source.tflite", **graphs), normal(1, 200)
    result = lstmconv.convert(source, tmp_path / "m.tflite", inputs=normal(3, 200))
    assert_same(LiteRt(result.files[0])(x), LiteRt(source)(x))
    assert "'serving_default' is read" in lstmconv.verify(source, result.files[0]).notes[0]


def test_labels_do_not_stay_with_another_output(described, tmp_path):
    inner = lstmconv.inspect(described, tensors=True).tensors[0].name
    result = lstmconv.convert(described, tmp_path / "m.tflite", keep_outputs=[inner])
    assert "'labels.txt': dropped" in result.notes[0] and not zipfile.is_zipfile(result.files[0])
