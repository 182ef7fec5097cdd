"""Made models, judged by the real runtimes and by the LSTM's equations."""

import json
from collections import Counter
from dataclasses import replace
from functools import cache
from typing import get_args

import numpy as np
import pytest
from typer.testing import CliRunner

import lstmconv
from lstmconv.cli import app
from lstmconv.formats.catalog import NNAPI
from lstmconv.formats.files import Source
from lstmconv.formats.nnapi.c_suite import tolerance
from lstmconv.formats.nnapi.call import Call
from lstmconv.formats.nnapi.json_reader import parse
from lstmconv.formats.nnapi.json_writer import write_json
from lstmconv.formats.options import ExportOptions
from lstmconv.maker.choices import FeatureName
from lstmconv.maker.recipe import Recipe
from lstmconv.maker.suite import suite
from tests.formats.nnapi.graphs import assert_same, floats, operations, read, run
from tests.support import fused_count, runtime

GATES = ("input", "forget", "cell", "output")
OPTIONAL = {
    "peephole": "peephole",
    "projection": "projection",
    "projection-bias": "projection_bias",
    "layer-norm": "layer_norm",
    "cross-linking": "aux_input",
}


def arrays(path):
    return dict(np.load(path))


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def by_gate(*shape, gates=GATES):
    return {gate: floats(*shape, seed=GATES.index(gate)) for gate in gates}


CELL = lstmconv.Cell(weights=by_gate(4, 3), recurrent=by_gate(4, 4), bias=by_gate(4))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def made(suffix):
        path = tmp_path_factory.mktemp("made") / "suite" / f"lstm{suffix}"
        return lstmconv.make(path, all=True, steps=4, verify=False)

    return made


@pytest.mark.parametrize(
    ("suffix", "count"), [(".onnx", 80), (".tflite", 84), (".nnapi.json", 117)]
)
def test_every_model_of_a_suite_is_one_operator_and_gives_its_outputs(suffix, count, made):
    cases = made(suffix)
    index = json.loads(cases[0].model.with_name("lstm.index.json").read_text())
    assert [each["model"] for each in index["cases"]] == [case.model.name for case in cases]
    assert len(cases) == count
    for case in cases:
        feeds, expected = arrays(case.inputs), arrays(case.expected)
        if suffix == ".nnapi.json":
            got = lstmconv.run(case.model, feeds).values()
            assert sum("LSTM" in name for name in operations(case.model)) == 1, case
        else:
            got = runtime(case.model)(*feeds.values())
            assert fused_count(case.model) == 1, case
        assert_same(got, expected.values(), 2e-3 if "float16" in case.features else 2e-5)
        asked = {OPTIONAL[name] for name in case.features if name in OPTIONAL}
        for layer in lstmconv.load(case.model).lstms:
            assert layer.present & set(OPTIONAL.values()) == asked, case
            assert ("input_gate" in layer.present) != ("cifg" in case.features), case


def test_nnapi_suite_has_the_integer_lstms_and_no_step_from_a_zero_state(monkeypatch):
    monkeypatch.setattr("lstmconv.maker.suite.needs_every_operand", bool)
    sizes = dict.fromkeys(["batch", "steps", "inputs", "units", "outputs"], 2)
    base = Recipe(kind="sequence", features=frozenset(), activation="tanh", seed=0, **sizes)
    recipes = [recipe for _, recipe in suite(base, "nnapi", NNAPI.profile(ExportOptions()))]
    assert Counter(each.integer for each in recipes) == {None: 108, "int8": 8, "uint8": 1}
    assert all({"h-input", "c-input"} <= each.features for each in recipes if each.kind == "step")


def test_zeroing_any_operand_fails_its_case(made, tmp_path, request):
    """The tolerances are those of the program that tests a driver."""
    cases = made(".nnapi.json")
    coarse = [case for case in cases if {"float16", "relaxed", "int8"} & set(case.features)]
    for case in cases if request.config.getoption("--thorough") else coarse[::12]:
        feeds, expected = arrays(case.inputs), arrays(case.expected)
        document = parse(Source(memoryview(case.model.read_bytes()), case.model))
        call = Call.of(next(each for each in document.operations() if "LSTM" in each.type))
        for slot, operand in zip(call.slots, call.operation.inputs):
            data = feeds.get(operand.name, operand.data)
            is_numbers = operand.type.is_tensor or slot.name.endswith("clip")
            if not is_numbers or data is None or not data.any():
                continue
            stored, zeroed = operand.data, {operand.name: data * 0} if operand.name else {}
            operand.data = None if zeroed else np.zeros_like(data)
            write_json(document, tmp_path / "zeroed.nnapi.json", pooled=False)
            operand.data = stored
            got = run(read(tmp_path / "zeroed.nnapi.json"), feeds | zeroed)
            assert not all(
                np.allclose(
                    ours, right.astype(float), *tolerance(ours.dtype, document.relaxed)[::-1]
                )
                for ours, right in zip(got, expected.values())
            ), (case, slot.name)


@pytest.mark.parametrize("feature", [each for each in get_args(FeatureName) if "clip" in each])
def test_clips_are_low_enough_to_act(feature, tmp_path):
    free, clipped = (
        lstmconv.make(tmp_path / f"{k}.nnapi.json", features=["projection", *more], verify=False)[0]
        for k, more in enumerate([[], [feature]])
    )
    assert np.abs(arrays(free.expected)["y"] - arrays(clipped.expected)["y"]).max() > 0.01


@pytest.mark.parametrize(
    ("features", "operation"),
    [
        (["int8", "no-bias", "cifg", "cell-clip"], "QUANTIZED_LSTM"),
        (["int8", "layer-norm", "projection-bias"], "QUANTIZED_LSTM"),
        (["uint8"], "QUANTIZED_16BIT_LSTM"),
    ],
)
@pytest.mark.parametrize("states", [[], ["h-input", "c-input", "state-outputs"]])
def test_integer_case_is_the_float_case_rounded(features, operation, states, tmp_path):
    integer, real = (
        lstmconv.make(
            tmp_path / f"{k}.nnapi.json", kind="step", features=features[k:] + states, verify=False
        )[0]
        for k in (0, 1)
    )
    assert operations(integer.model) == [operation]
    got = lstmconv.run(integer.model, arrays(integer.inputs))
    assert_same(got.values(), arrays(integer.expected).values())
    for value, (name, steps) in zip(read(integer.model).output_values, got.items(), strict=True):
        reals = arrays(real.expected)[name]
        q = value.type.quantization
        np.testing.assert_allclose((steps.astype(int) - q.zero_point) * q.scale, reals, atol=0.03)


def test_a_case_can_be_made_again_byte_for_byte(tmp_path):
    options = ["--kind", "Bidirectional", "--with", "cifg,Layer_Norm", "--with=merged", "--seed", 5]
    result = command("make", tmp_path / "a.NNAPI.JSON", *options, "--json")
    (case,) = json.loads(result.stdout)["cases"]
    assert case["features"] == ["cifg", "layer-norm", "merged"]
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    lstmconv.make(case["model"], **{key: case[key] for key in ("kind", "features", "seed")})
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("options", "why"),
    [
        (["--with", "peepholes"], "no feature 'peepholes'"),
        (["--with", "merged"], "needs two directions"),
        (["--kind", "step", "--with", "lengths"], "a single step cannot have lengths"),
        (["--kind", "bidirectional", "--with", "cross-linking,parallel-linking"], "one kind"),
        (["--activation", "gelu"], "activation must be one of"),
        (["--units", "0"], "must be positive"),
        (["--units", "99999999"], "over the limit"),
        (["--with", "int8,layer-norm"], "runs a single step"),
        (["--kind", "step", "--with", "int8"], "drops the biases"),
        (["--kind", "step", "--with", "uint8,cifg"], "cannot have cifg"),
        (["--kind", "step", "--with", "uint8", "--activation", "relu"], "only tanh"),
        (["--with", "uint8"], "an operation of NNAPI, not of ONNX"),
        (["--all", "--with", "cifg"], "--all chooses"),
        (["--all", "--with", "int8"], "--all chooses"),
    ],
)
def test_wrong_options_write_nothing(options, why, tmp_path):
    name = "model.onnx" if "ONNX" in why else "model.nnapi.json"
    result = command("make", tmp_path / name, *options)
    assert result.exit_code == 2
    assert why in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_built_step_follows_the_equations(suffix, tmp_path):
    three = GATES[1:]
    cell = lstmconv.Cell(
        weights=by_gate(4, 3, gates=three),
        recurrent=by_gate(4, 2, gates=three),
        bias=by_gate(4, gates=three),
        peephole={"forget": [1, 2, 3, 4], "output": [0.5] * 4},
        projection=floats(2, 4),
    )
    layer = lstmconv.Layer(forward=cell, h_input=True, c_input=True, cell_clip=0.5)
    (path, *_) = lstmconv.save(lstmconv.build(layer), tmp_path / f"step{suffix}").files
    x, h, c = floats(1, 3), floats(1, 2), floats(1, 4)
    z = {g: x @ cell.weights[g].T + h @ cell.recurrent[g].T + cell.bias[g] for g in three}
    forget = 1 / (1 + np.exp(-z["forget"] - c * cell.peephole["forget"]))
    new = np.clip(forget * c + (1 - forget) * np.tanh(z["cell"]), -0.5, 0.5)
    y = np.tanh(new) / (1 + np.exp(-z["output"] - new / 2)) @ cell.projection.T
    assert_same(runtime(path)(x, h, c), [y])


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"peephole": {"forget": floats(4)}}, "the input gate's peephole operand is missing"),
        ({"bias": by_gate(5)}, r"bias must have shape \[4\]"),
        ({"projection_bias": floats(4)}, "needs a projection"),
        ({"norm": {"update": floats(4)}}, "not 'update'"),
        ({"projection": "weights"}, "not an array of numbers"),
        ({"weights": by_gate(4)}, "must have rank 2"),
    ],
)
def test_invalid_cell_names_the_operand(changes, why):
    with pytest.raises(lstmconv.UsageError, match=why):
        lstmconv.build(lstmconv.Layer(forward=replace(CELL, **changes), steps=2))


def test_recorder_replaces_no_file_of_the_users(tmp_path):
    assert [command("recorder", tmp_path / "new").exit_code for _ in range(2)] == [0, 0]
    (tmp_path / "Makefile").write_text("mine")
    assert command("recorder", tmp_path).exit_code == 2
    assert command("recorder", tmp_path / "Makefile").exit_code == 2
    assert (tmp_path / "Makefile").read_text() == "mine"
    assert not (tmp_path / "save.c").exists()
