"""Find out whether a case would catch a driver that overlooks one of its operands."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from lstmconv.formats.nnapi.c_suite import tolerance
from lstmconv.ir import Array, Environment, Graph
from lstmconv.ir.interpret import interpret
from lstmconv.maker.recipe import Recipe

_MARGIN = 2
"""A driver's own error may cancel one tolerance of the difference."""


def needs_every_operand(recipe: Recipe) -> bool:
    """Say whether the case fails when any one input, parameter or clip is zero."""
    results = _results(recipe)
    expected = [each.astype(float) for each in next(results)]

    def fails(got: Array, wanted: Array) -> bool:
        absolute, relative = tolerance(got.dtype, "relaxed" in recipe.features)
        return not np.allclose(got, wanted, _MARGIN * relative, _MARGIN * absolute)

    return all(any(map(fails, outputs, expected)) for outputs in results)


def _results(recipe: Recipe) -> Iterator[Sequence[Array]]:
    """Yield the right outputs, and then those with each operand zeroed. A clip of 0 is no clip."""
    graph, arrays = _with_parameters_as_inputs(recipe)
    yield interpret(graph, arrays, Environment())
    for k, array in enumerate(arrays):
        if array.any():
            zeroed = [*arrays[:k], np.zeros_like(array), *arrays[k + 1 :]]
            yield interpret(graph, zeroed, Environment())
    for clip in (name for name in recipe.listed if name.endswith("clip")):
        unclipped = replace(recipe, features=recipe.features - {clip})
        yield interpret(*_with_parameters_as_inputs(unclipped), Environment())


def _with_parameters_as_inputs(recipe: Recipe) -> tuple[Graph, list[Array]]:
    model, feeds = recipe.build()
    graph = model.graph
    stored = {v: v.data for node in graph.nodes for v in node.operands if v.data is not None}
    return Graph((*graph.inputs, *stored), graph.outputs), [*feeds.values(), *stored.values()]
