"""From a legalized model to a document that Android would accept and compute rightly."""

from collections.abc import Mapping
from pathlib import Path

from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import Problem, UnsupportedError
from lstmconv.formats import recorded
from lstmconv.formats.catalog import NNAPI
from lstmconv.formats.nnapi import rules  # noqa: F401 (importing the rules registers them)
from lstmconv.formats.nnapi.c_writer import write_c
from lstmconv.formats.nnapi.call import OperandProblem
from lstmconv.formats.nnapi.codes import ANDROID_VERSIONS, RELAXED
from lstmconv.formats.nnapi.document import Document, Subgraph
from lstmconv.formats.nnapi.json_writer import write_json
from lstmconv.formats.nnapi.validate import feature_level, kernel_faults, violations
from lstmconv.formats.nnapi.writer import Writer
from lstmconv.formats.options import ExportOptions
from lstmconv.formats.writing import output_names
from lstmconv.ir import Model


def write(
    models: Mapping[str, Model], path: Path, options: ExportOptions, diagnostics: Diagnostics
) -> None:
    (model,) = models.values()
    document = _build(model, diagnostics)
    level = feature_level(document)
    android = ANDROID_VERSIONS.get(level, "12 with an updated NNAPI module")
    text = f"the graph needs NNAPI feature level {level} (Android {android})"
    diagnostics.note("runtime-needed", text)
    if NNAPI.is_code(path):
        write_c(document, path)
        if listed := ", ".join(repr(key) for key in model.metadata if key != recorded.KEY):
            diagnostics.note("metadata-dropped", f"C has no place for the metadata {listed}")
    else:
        write_json(document, path, pooled=not options.single_file)


def _build(model: Model, diagnostics: Diagnostics) -> Document:
    if not model.inputs:
        raise UnsupportedError("an NNAPI model needs an input", hint="leave one input unset")
    referenced: list[Subgraph] = []
    main = Writer(model.graph, referenced).subgraph([port.scratch for port in model.outputs])
    _name_ports(model, main, diagnostics)
    document = Document(
        main, referenced, model.annotations.get(RELAXED, False), dict(model.metadata)
    )
    if problems := violations(document) or list(kernel_faults(document)):
        raise UnsupportedError.of(map(_as_refusal, problems))
    return document


def _name_ports(model: Model, main: Subgraph, diagnostics: Diagnostics) -> None:
    names = [*(port.name for port in model.inputs), *output_names(model, diagnostics)]
    values = model.graph.inputs + model.graph.outputs
    for name, value, operand in zip(names, values, main.inputs + main.outputs):
        operand.name = name
        if not value.rank:
            diagnostics.note(
                "rank-raised", f"{name!r} has shape [1], as NNAPI has no tensors of rank 0"
            )


def _as_refusal(problem: Problem) -> Problem:
    """Restate a problem at the source's node: the user never sees the NNAPI operation."""
    if not isinstance(problem, OperandProblem):
        return problem
    at = problem.operation_place
    is_reshaped = (problem.operation_type, problem.operand_name) == ("RESHAPE", "input")
    if is_reshaped and problem.exceeds_max_rank:
        why = "no NNAPI operation lowers the rank of an input that is above 4, and this needs that"
        return Problem(why, at, "export the model with inputs of rank 4 at most")
    operand = f"{problem.operand_name} of {problem.operation_type}"
    why = f"NNAPI does not support this: for the {operand}, {problem.why}"
    return Problem(why, at, problem.hint)
