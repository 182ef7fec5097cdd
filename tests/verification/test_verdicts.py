import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import LimitError, UsageError, VerificationError
from lstmconv.ir import Graph, Value, constant, replay
from lstmconv.ops import RELU, Lstm
from lstmconv.passes.prepare import drop_cell_clip
from lstmconv.passes.state.modes import apply_mode
from lstmconv.verification.check import check
from lstmconv.verification.models import VerifyOptions
from tests.verification.models import TIME, cell, in_memory, model_of, streamer, tagger, tensor


def compare(reference, other, **settings):
    return check(in_memory(reference, "a"), in_memory(other, "b"), VerifyOptions(**settings))


def with_output(model, function):
    return model.with_graph(Graph(model.graph.inputs, (function(model.graph.outputs[0]),)))


def last_step(model):
    return with_output(model, lambda y: ops.pick(y, 0, y.shape[0] - 1))


def rounded_otherwise(model):
    """Every weight is one float32 step away, as after a different order of summation."""

    def nudged(value):
        return Value(value.type, np.nextafter(value.data, np.float32(9)))

    inputs = model.graph.inputs
    return model.with_graph(Graph(inputs, replay(model.graph, inputs, constants=nudged)))


def test_a_model_equals_itself():
    found = compare(tagger(), tagger())
    assert (found.verdict, found.max_error, found.diagnosis) == ("equivalent", 0, None)
    found.raise_if_failed()


def test_a_failure_raises_and_has_a_json_form():
    found = compare(tagger(), with_output(tagger(), ops.log))
    assert found.diagnosis.summary == "output 'y' holds NaN"
    document = json.loads(json.dumps(found.to_json(), allow_nan=False))
    assert (document["verdict"], document["max_error"]) == ("different", None)
    with pytest.raises(VerificationError, match="holds NaN"):
        found.raise_if_failed()


def test_a_missing_or_reshaped_output_fails():
    whole = streamer()
    part = replace(
        whole, outputs=whole.outputs[:2], graph=Graph(whole.graph.inputs, whole.graph.outputs[:2])
    )
    assert compare(whole, part).diagnosis.summary == "the other model has no output like 'cn'"
    assert "has shape" in compare(tagger(), last_step(tagger())).diagnosis.summary


def test_nothing_compared_fails():
    broken = with_output(tagger(), lambda y: ops.log(ops.sub(y, 2)))
    found = compare(broken, broken)
    assert found.verdict == "different"
    assert found.diagnosis.summary.startswith("nothing was compared")


def test_a_probe_that_overflows_is_made_milder():
    model = tagger(gain=3, units=16, candidate=RELU, output=RELU)
    found = compare(model, rounded_otherwise(model))
    assert found.verdict == "equivalent"
    assert found.checks[0].calls > 10


@pytest.mark.parametrize("ending", [lambda model: model, last_step])
def test_a_chaotic_model_may_drift_but_not_differ(ending):
    model = ending(tagger(gain=2, units=32))
    twin = rounded_otherwise(model)
    assert compare(model, twin, atol=1e-2).verdict == "different"
    assert compare(model, twin).verdict == "equivalent"
    assert compare(model, with_output(twin, lambda y: ops.mul(y, 1.01))).verdict == "different"


def test_passing_only_by_a_looser_tolerance_is_not_equivalence():
    near = with_output(tagger(), lambda y: ops.add(y, 1e-3))
    assert compare(tagger(), near).verdict == "different"
    assert compare(tagger(), near, atol=2e-3).verdict == "within-bound"
    assert compare(tagger(), near, min_snr=30).verdict == "within-bound"
    assert compare(tagger(), near, min_snr=80).verdict == "different"


@pytest.mark.parametrize(
    "setting", [{"atol": -1}, {"rtol": float("nan")}, {"seed": -1}, {"report": Path("model.onnx")}]
)
def test_a_senseless_setting_is_refused(setting):
    with pytest.raises(UsageError):
        VerifyOptions(**setting)


def test_a_tiny_model_that_asks_for_minutes_is_refused():
    x = tensor(1, 1, 3)
    _, h, _ = ops.Lstm().on(cell(ops.broadcast(x, (9_000_000, 1, 3))))
    model = model_of({"x": x}, {"h": h})
    with pytest.raises(LimitError, match="too long to verify"):
        compare(model, model)


def test_other_names_and_orders_are_paired_aloud():
    model = streamer(("in0", "in2", "in1", "out1", "out2", "out0"))
    inputs, outputs = (0, 2, 1), (2, 0, 1)
    graph = model.graph
    shuffled = model_of(
        {model.inputs[k].name: graph.inputs[k] for k in inputs},
        {model.outputs[k].name: graph.outputs[k] for k in outputs},
    )
    found = compare(streamer(), shuffled)
    assert found.verdict == "equivalent"
    assert "'h' with 'in2', 'c' with 'in1'" in found.notes[0]
    assert "'hn' with 'out2', 'cn' with 'out0'" in found.notes[0]


def test_a_fixed_axis_is_tried_at_its_size_and_noted():
    found = compare(tagger(), tagger(steps=5))
    assert found.verdict == "equivalent"
    assert "only time = 5 was tried" in found.notes[0]


@pytest.mark.parametrize("mode", ["reset", "carry", "explicit"])
def test_hidden_state_matches_each_way_of_holding_it(mode):
    hidden = apply_mode(tagger(3, 1), "carry", Diagnostics())
    assert compare(hidden, apply_mode(hidden, mode, Diagnostics())).verdict == "equivalent"


@pytest.mark.parametrize("mode", ["carry", "explicit"])
def test_a_stateless_reference_takes_a_stateful_twin_only_on_request(mode):
    model = tagger(3, 1)
    twin = apply_mode(model, mode, Diagnostics())
    assert compare(model, twin).verdict == "different"
    assert (
        check(in_memory(model, changed=twin), in_memory(twin), VerifyOptions()).verdict
        == "equivalent"
    )


def test_a_wrong_change_by_an_option_is_caught_against_the_source():
    wrong = apply_mode(tagger(3, 1, gain=0.6), "carry", Diagnostics())
    found = check(in_memory(tagger(3, 1), changed=wrong), in_memory(wrong), VerifyOptions())
    assert found.verdict == "different"


def test_drift_from_a_dropped_clip_is_reported_beside_the_gate():
    model = tagger(cell_clip=0.5)
    dropped = drop_cell_clip(model)
    reference = in_memory(model, changed=dropped, approximated_by="--drop-cell-clip")
    found = check(reference, in_memory(dropped), VerifyOptions())
    assert (found.verdict, found.max_error) == ("within-bound", 0)
    assert [check.max_error > 0.1 for check in found.checks if check.purpose == "drift"] == [True]
    assert found.notes[-1].startswith("--drop-cell-clip changed the outputs by up to")


def test_the_first_diverging_layer_and_step_are_named():
    def stacked(clip):
        x = tensor(TIME, 1, 3)
        first, *_ = Lstm().on(cell(x))
        saturated = (constant(np.full(4, 20, np.float32)),) * 4
        _, _, c = Lstm(cell_clip=clip).on(replace(cell(first, seed=1), bias=saturated))
        return model_of({"x": x}, {"c": c})

    found = compare(stacked(4.5), stacked(None)).diagnosis
    assert (found.layer, found.step) == ("lstm1", 4)
    assert found.cause == "matches without the cell clip in lstm1"


def test_saved_inputs_replay_the_failure(tmp_path):
    model = streamer()
    capped = model.with_graph(
        Graph(
            model.graph.inputs, (*model.graph.outputs[:2], ops.Clip(-3, 3)(model.graph.outputs[2]))
        )
    )
    first = compare(model, capped, save_inputs=tmp_path / "in.npz")
    again = compare(model, capped, inputs=[dict(np.load(tmp_path / "in.npz"))])
    assert first.verdict == again.verdict == "different"
    assert (again.diagnosis.summary, again.diagnosis.call) == (
        first.diagnosis.summary,
        first.diagnosis.call,
    )
