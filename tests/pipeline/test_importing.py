"""The importer starts again when it finds that axes are tied, but not once for each tie."""

import pytest

from lstmconv.pipeline import importing
from tests.support import imported, normal, onnx_file

COUNT = 30


@pytest.mark.parametrize("first", ["t, b", "5, 1"])
def test_the_ties_of_many_inputs_are_found_together(first, tmp_path, monkeypatch):
    inputs = ", ".join(f"float[{'t, b' if k else first}, 1] x{k}" for k in range(COUNT))
    names = ", ".join(f"x{k}" for k in range(COUNT))
    graph = f"({inputs}) => (float[] y) {{ y = Concat<axis=2>({names}) }}"
    contexts, read = [], importing._read_once
    monkeypatch.setattr(importing, "_read_once", lambda *a: contexts.append(a[1]) or read(*a))
    model = imported(onnx_file(tmp_path / "m.onnx", graph))
    assert len({value.shape for value in model.input_values}) == 1
    assert len(contexts) <= 2


def test_an_axis_that_turns_out_to_be_1_ties_no_other(tmp_path):
    graph = """(float[a, 2] x, float[b, 2] z) => (float[] joined, float[] sum) {
        joined = Concat<axis=1>(x, row) sum = Add(x, z) }"""
    x, z = imported(onnx_file(tmp_path / "m.onnx", graph, row=normal(1, 2))).input_values
    assert x.shape == (1, 2) and not z.type.is_static


def test_a_branch_that_a_tie_rules_out_ties_nothing(tmp_path):
    graph = """(float[a, 2] x, float[b, 2] z) => (float[] joined, float[] y) {
        joined = Concat<axis=1>(x, z) m = Size(x) n = Size(z) same = Equal(m, n)
        y = If(same) <then_branch = kept () => (k) { k = Identity(x) },
                      else_branch = other () => (o) { o = Concat<axis=1>(x, rows) }> }"""
    x, z = imported(onnx_file(tmp_path / "m.onnx", graph, rows=normal(3, 2))).input_values
    assert x.shape == z.shape and not x.type.is_static
