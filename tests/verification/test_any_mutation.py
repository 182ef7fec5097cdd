"""Any one node, attribute or constant of a model is changed, and verification must notice.

    python -m tests.verification.test_any_mutation COUNT [FOLDER...]

tries COUNT mutants of each fixture, or of each model below the folders.
"""

import random
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest

import lstmconv
from lstmconv import ops
from lstmconv.executor import Executor
from lstmconv.ir import Expr, Graph, Value, replay
from lstmconv.passes.quantize import dequantized
from lstmconv.verification.inputs.probes import InputGenerator, ProbeSpec
from tests.support import FIXTURES, loaded, runtime
from tests.verification.models import written

KINDS = {
    ops.Unary: ["abs", "neg", "sigmoid", "tanh", "elu", "softplus", "gelu", "sin", "floor"],
    ops.Binary: ["add", "sub", "mul", "maximum", "minimum", "less", "less_equal", "equal", "or"],
    ops.Reduce: ["sum", "mean", "max", "min"],
    ops.ArgReduce: ["max", "min"],
    ops.Pool: ["max", "average"],
}
ACTIVATIONS = [ops.SIGMOID, ops.TANH, ops.RELU6, ops.Activation("hard_sigmoid", 0.2, 0.5)]


def other_value(value, rng):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | Expr):
        return value + rng.choice([-1, 1])
    if value is None or (isinstance(value, float) and not np.isfinite(value)):
        return rng.choice([1.0, 6.0, 40.0]) * (-1 if value and value < 0 else 1)
    if isinstance(value, float):
        return value * rng.choice([0.5, 1.1, 100]) or 0.1
    if isinstance(value, ops.Activation):
        return rng.choice(ACTIVATIONS)
    if type(value) is tuple and value:
        k, items = rng.randrange(len(value)), list(value)
        items[k] = other_value(items[k], rng)
        return tuple(items if rng.random() < 0.7 else rng.sample(value, len(value)))
    return value


def attribute_changed(op, inputs, rng):
    name = rng.choice([each.name for each in fields(op) if each.compare] or [None])
    if name == "kind":
        return replace(op, kind=rng.choice(KINDS[type(op)])).apply(*inputs)
    return replace(op, **{name: other_value(getattr(op, name), rng)}).retrace(inputs, replay)


def constant_changed(op, inputs, rng):
    k = rng.choice([k for k, v in enumerate(inputs) if v and v.data is not None])
    data = inputs[k].data.copy()
    place = slice(None) if rng.random() < 0.3 else rng.randrange(data.size)
    if data.dtype.kind == "f":
        data.flat[place] += rng.choice([-0.5, 0.05, 0.2]) * (
            np.abs(data[np.isfinite(data)]).max(initial=0) or 1
        )
    else:
        data.flat[place] ^= np.array(1 if not inputs[k].type.quantization else 16, data.dtype)
    return op.retrace([*inputs[:k], Value(inputs[k].type, data), *inputs[k + 1 :]], replay)


def removed(op, inputs, rng):
    results = op.retrace(inputs, replay)
    return [rng.choice([v for v in inputs if v and v.type == results[0].type]), *results[1:]]


def operands_swapped(op, inputs, rng):
    j, k = rng.sample([k for k, value in enumerate(inputs) if value], 2)
    return op.retrace([inputs[{j: k, k: j}.get(n, n)] for n in range(len(inputs))], replay)


MUTATIONS = [attribute_changed, attribute_changed, constant_changed, removed, operands_swapped]


def port_type(value):
    return value.dtype, [size if isinstance(size, int) else None for size in value.shape]


def mutated(model, rng):
    """Return a mutant with the model's ports, and what was changed."""
    nodes, inputs = list(model.graph.walk()), model.graph.inputs
    while True:
        victim, mutation = rng.choice(nodes), rng.choice(MUTATIONS)

        def visit(node, arguments, victim=victim, mutation=mutation):
            return mutation(node.op, arguments, rng) if node is victim else None

        with suppress(Exception):  # most changes give no valid graph
            outputs = replay(model.graph, inputs, visit=visit)
            if [*map(port_type, outputs)] == [*map(port_type, model.graph.outputs)]:
                text = f"{mutation.__name__}: {victim.op.label} at {victim.place}"
                return model.with_graph(Graph(inputs, outputs)), text


def changes_function(model, mutant, seed):
    """Run both on many inputs of other kinds than the probes. Where the model fails, none count."""
    model, mutant = dequantized(model), dequantized(mutant)
    generator, rng = InputGenerator(model, seed=seed + 1000), random.Random(seed)
    for number in range(40):
        magnitude, steps = 10 ** rng.uniform(-3, 2), rng.randint(1, 40)
        spec = ProbeSpec(str(number), magnitude, steps, rng.randint(1, 3), padded=number % 2)
        spec = replace(spec, held=number % 5 == 0)
        runs = []
        for each in map(Executor, (model, mutant)):
            with suppress(lstmconv.Error):
                feeds = [
                    dict(zip((p.name for p in model.inputs), c)) for c in generator.make(spec).calls
                ]
                runs.append([array * 1.0 for feed in feeds for array in each(feed).values()])
                continue
            break
        for a, b in zip(*runs) if len(runs) == 2 else ():
            if a.shape != b.shape or np.any(abs(a - b) > 1e-2 * abs(a).max(initial=0) + 1e-4):
                return True
    return False


def is_shown(source, other, inputs):
    """Replay the failing calls on the real runtimes, apart from lstmconv."""
    ours, theirs = runtime(source), runtime(other)
    for call in zip(*inputs.values()):
        expected = ours(*call)
        try:
            found = theirs(*call)
        except Exception:  # noqa: BLE001 (the runtimes raise many kinds)
            return True
        if not all(map(np.array_equal, expected, found)):
            return True
    return False


def outcomes(path, count, folder, first=0):
    """Yield what became of each of `count` mutants, and what it was."""
    model = loaded(path)
    source = written(model, folder / f"source{path.suffix}")
    for seed in range(first, first + count):
        mutant, text = mutated(model, random.Random(f"{path.name} {seed}"))
        try:
            other = written(mutant, folder / f"mutant{path.suffix}")
        except lstmconv.Error:
            continue
        found = lstmconv.verify(source, other)
        outcome, inputs = found.verdict, found.failing_inputs
        if outcome == "different":
            is_whole = inputs and len(inputs) == len(model.inputs)  # or else state is fed back
            outcome = (
                "not shown"
                if not inputs or (is_whole and not is_shown(source, other, inputs))
                else outcome
            )
        elif not changes_function(model, mutant, seed):
            outcome += ", and no change was seen"
        elif outcome != "inconclusive":
            outcome = "missed"
        yield outcome, f"{seed} {text}"


def models_in(folder):
    return sorted(path for path in folder.rglob("*") if path.suffix in (".onnx", ".tflite"))


@pytest.mark.sampled
@pytest.mark.parametrize("path", models_in(FIXTURES), ids=lambda path: path.name)
def test_no_mutant_that_changes_the_function_passes(path, thorough, tmp_path):
    found = {text: outcome for outcome, text in outcomes(path, 30 if thorough else 5, tmp_path)}
    assert not [text for text, outcome in found.items() if outcome in ("missed", "not shown")]
    assert "different" in found.values()


if __name__ == "__main__":
    totals = Counter()
    with tempfile.TemporaryDirectory() as name:
        for path in (
            each for folder in sys.argv[2:] or [FIXTURES] for each in models_in(Path(folder))
        ):
            for outcome, text in outcomes(path, int(sys.argv[1]), Path(name)):
                totals[outcome] += 1
                if outcome not in ("different", "equivalent, and no change was seen"):
                    print(outcome, path, text, flush=True)
    print(dict(totals))
