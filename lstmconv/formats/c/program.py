"""A model as the statements of its functions, with a place in memory for every buffer."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lstmconv.formats.c import rules  # noqa: F401 (importing the rules registers them)
from lstmconv.formats.c.memory import MemoryPlan, plan_memory
from lstmconv.formats.c.statements import Statement
from lstmconv.formats.c.tensors import Buffer, Kind, View
from lstmconv.formats.c.writer import Names, Writer
from lstmconv.ir import DType, Model, Value

_MAX_STATEMENTS = 64
"""A layer goes on in a new function after so many, as compilers are slow on a long one."""


class Part(NamedTuple):
    """The statements of one function."""

    layer: str
    statements: list[Statement]


class Member(NamedTuple):
    """An array in the context."""

    name: str
    dtype: DType
    size: int


@dataclass(frozen=True)
class Program:
    prefix: str
    """The public names start with this."""
    inputs: list[Buffer]
    outputs: list[Buffer]
    state: list[Buffer]
    parts: list[Part]
    reset: list[Statement]
    memory: MemoryPlan

    @property
    def members(self) -> list[Member]:
        """List the context's arrays. The widest types come first, which leaves no gaps."""
        state = (Member(each.name, each.dtype, each.size) for each in self.state if each.size)
        pools = (Member(pool_name(dtype), dtype, n) for dtype, n in self.memory.pools.items())
        members = sorted([*state, *pools], key=lambda each: -each.dtype.itemsize)
        return members or [Member("unused", np.dtype("int8"), 1)]

    @property
    def context_bytes(self) -> int:
        alignment = self.members[0].dtype.itemsize
        return -(-sum(m.size * m.dtype.itemsize for m in self.members) // alignment) * alignment


def pool_name(dtype: DType) -> str:
    return f"scratch_{dtype}"


def build(model: Model, prefix: str, names: Names) -> Program:
    """`model` has been lowered."""

    def array(name: str, value: Value, kind: Kind) -> View:
        shape = value.type.static_shape
        return Buffer(names(name), value.dtype, math.prod(shape), kind).view(shape)

    inputs = [array(f"in_{p.name}", v, "input") for p, v in zip(model.inputs, model.input_values)]
    outputs = [
        array(f"out_{p.name}", v, "output") for p, v in zip(model.outputs, model.output_values)
    ]
    state = [
        array(f"state_{s.name}", v, "state") for s, (v, _) in zip(model.states, model.state_values)
    ]
    fed_back = {output: inputs[k].buffer for k, output in model.state_pairs.items()}
    for k, buffer in fed_back.items():
        outputs[k].buffer.twin = buffer if buffer.dtype == outputs[k].dtype else None

    w = Writer()
    w.state = [*state, *(outputs[k] for k in fed_back)]
    ports = ((model.input_values[k], model.output_values[n]) for k, n in model.state_pairs.items())
    updates = {new: old for old, new in (*ports, *model.state_values)}
    results = [*zip([*outputs, *state], w.graph(model.graph, [*inputs, *state], updates))]
    for target, result in results:
        if target not in w.state:
            w.assign(target, result)
    w.update(pair for pair in results if pair[0] in w.state)

    starts = Writer()
    for view, held in zip(state, model.states):
        starts.layer = view.buffer.name
        starts.assign(
            view, starts.constant(np.broadcast_to(held.initial, view.shape).astype(view.dtype))
        )
    return Program(
        prefix,
        inputs=[view.buffer for view in inputs],
        outputs=[view.buffer for view in outputs],
        state=[view.buffer for view in state],
        parts=_parts(w),
        reset=starts.statements,
        memory=plan_memory(w.statements),
    )


def _parts(w: Writer) -> list[Part]:
    parts = [Part("inputs", [])]
    for start, stop in pairwise([*w.node_starts, len(w.statements)]):
        layer = w.node_starts[start]
        if start < stop and (
            layer != parts[-1].layer or len(parts[-1].statements) >= _MAX_STATEMENTS
        ):
            parts.append(Part(layer, []))
        parts[-1].statements.extend(w.statements[start:stop])
    return parts
