"""From a legalized model to a document that Android would accept and compute rightly."""

import re
from dataclasses import replace

from lstmconv.errors import Problem, UnsupportedError
from lstmconv.formats.nnapi.document import Document, Subgraph
from lstmconv.formats.nnapi.validate import kernel_faults, violations
from lstmconv.formats.nnapi.writer import Writer
from lstmconv.formats.writing import output_names
from lstmconv.ir import Model

_POSITION = re.compile(r"\.(in|out)puts\[\d+\] \((\w+ of \w+)\)$")


def export(model: Model, notes: list[str]) -> Document:
    if not model.inputs:
        raise UnsupportedError("an NNAPI model needs an input", hint="leave one input unset")
    referenced: list[Subgraph] = []
    main = Writer(model.graph, referenced).subgraph([port.scratch for port in model.outputs])
    _name_ports(model, main, notes)
    document = Document(main, referenced, model.relaxed)
    if problems := violations(document) or list(kernel_faults(document)):
        raise UnsupportedError.of(map(_as_refusal, problems))
    return document


def _name_ports(model: Model, main: Subgraph, notes: list[str]) -> None:
    names = [*(port.name for port in model.inputs), *output_names(model, notes)]
    values = model.graph.inputs + model.graph.outputs
    for name, value, operand in zip(names, values, main.inputs + main.outputs):
        operand.name = name
        if not value.rank:
            notes.append(f"{name!r} has shape [1], as NNAPI has no tensors of rank 0")


def _as_refusal(problem: Problem) -> Problem:
    """The user knows the source's node, and not the operation that it would have become."""
    match = _POSITION.search(problem.at)
    if not match:
        return problem
    why = f"NNAPI does not support this: for the {match[2]}, {problem.why}"
    return replace(problem, at=problem.at[: match.start()], why=why)
