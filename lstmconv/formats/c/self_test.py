"""Writes the self-test: some calls, and the results that the executor gave for them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, TextIO

import numpy as np

from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import Error
from lstmconv.executor import Executor
from lstmconv.formats.c.program import Program
from lstmconv.formats.c.source import call, write_array
from lstmconv.formats.c.tensors import Buffer
from lstmconv.formats.c.writer import Names
from lstmconv.formats.c_text import c_numbers, c_type
from lstmconv.formats.options import SampleCalls
from lstmconv.ir import F64, I64, Array, Environment, Model, Node, Port, Value
from lstmconv.ops import Cast, Clip, Quantize

_FLOAT_SHARE, _MIXED_SHARE = 1e-3, 0.05
"""An output may be off by this share of its peak. Behind a float, a rounding may go either way."""
_NOISE, _DRIFT_MARGIN = 1e-6, 4
"""It may also be off by this many times the effect of so much relative noise."""
_LOOSE_SHARE = 0.25
"""A bound above this share of the peak gets a note."""
_EXACT = ("abs", "neg", "max", "min", "maximum", "minimum")
"""These variants of an op round nothing."""
_TEST = """
int {name}_self_test({name}_self_test_memory *memory) {{
  {name}_reset(&memory->context);
  for (int call = 0; call < {calls}; call++) {{
{run} != 0) return call + 1;
    const int checked = call - {warm_up};
    if (checked < 0) continue;
{checks}
  }}
  return 0;
}}
#endif
"""
_CHECK = """\
    for (int i = 0; i < {size}; i++) {{
      const {type} found = memory->{output}[i], known = {known}[{size} * checked + i];
      if ({differs}) return call + 1;
    }}"""


def write_self_test(
    file: TextIO,
    model: Model,
    program: Program,
    calls: SampleCalls,
    names: Names,
    diagnostics: Diagnostics,
) -> None:
    """`model` has been lowered. If it has no floats, the code must give its results exactly."""
    file.write(f"\n#ifdef {program.prefix.upper()}_SELF_TEST")
    if not (results := [*_results(Executor(model), calls)]):
        file.write('\n#error "lstmconv found no input that this model takes"\n#endif\n')
        return

    values = [*model.graph.inputs, *(v for node in model.graph.walk() for v in node.outputs)]
    has_floats = any(value.type.is_float for value in values)
    drifted = [*_results(_with_rounding_noise(model), calls)] if has_floats else results
    stored = len(calls.inputs)
    warm_up = max(0, len(results) - stored)
    share = _MIXED_SHARE if model.graph.find(Quantize) else _FLOAT_SHARE
    outputs = [
        _Output(port, value, buffer, _column(results[warm_up:], k), _column(drifted[warm_up:], k))
        for k, (port, value, buffer) in enumerate(
            zip(model.outputs, model.output_values, program.outputs)
        )
        if not port.scratch
    ]
    states = {model.outputs[k].name for k in model.state_pairs.values()}
    answers = [each for each in outputs if each.port.name not in states]
    _note_weaknesses(outputs, answers or outputs, diagnostics)

    def table(name: str, column: Sequence[Array]) -> str:
        data = np.array(column)
        write_array(file, name := names(name), data if data.size else np.zeros(1, data.dtype))
        return name

    def check(output: _Output) -> str:
        buffer = output.buffer
        return _CHECK.format(
            size=buffer.size,
            type=c_type(buffer.dtype),
            output=buffer.name,
            known=table(f"test_{buffer.name}", output.known),
            differs=_difference(output.allowed_error(share) if has_floats else None),
        )

    arguments = [
        f"{table(f'test_{buffer.name}', column)} + {buffer.size} * (call % {stored})"
        for buffer, column in zip(program.inputs, zip(*calls.inputs))
    ]
    arguments += (f"memory->{buffer.name}" for buffer in program.outputs)
    checks = "\n".join(map(check, outputs))
    run = call(f"    if ({program.prefix}_run", ["&memory->context", *arguments])
    file.write(
        _TEST.format(
            name=program.prefix, calls=len(results), warm_up=warm_up, run=run, checks=checks
        )
    )


def _column(calls: Sequence[Sequence[Array]], port: int) -> list[Array]:
    return [arrays[port] for arrays in calls]


def _results(execute: Executor, calls: SampleCalls) -> Iterator[list[Array]]:
    """Stop at a call that the model cannot take."""
    model = execute.model
    with suppress(Error):
        for arrays in islice(cycle(calls.inputs), calls.warm_up + len(calls.inputs)):
            results = execute({port.name: array for port, array in zip(model.inputs, arrays)})
            yield [results[port.name] for port in model.outputs]


def _with_rounding_noise(model: Model) -> Executor:
    """Disturb the floats that another compiler or processor may round otherwise."""
    rng = np.random.default_rng(0)

    def disturb(node: Node[Any], inputs: object, results: list[Array]) -> None:
        op = node.op
        if op.moves_only or op.graphs or isinstance(op, Clip | Cast) or op.variant in _EXACT:
            return
        for k, y in enumerate(results):
            if y.dtype.kind == "f":
                noisy = y * rng.uniform(1 - _NOISE, 1 + _NOISE, y.shape)
                is_exact = (y == np.round(y)) & (np.abs(y) < 2 ** np.finfo(y.dtype).nmant)
                results[k] = np.where(is_exact, y, noisy).astype(y.dtype)

    return Executor(model, disturb, Environment(observe_nested=disturb))


@dataclass(frozen=True)
class _Output:
    port: Port
    value: Value
    buffer: Buffer
    known: Sequence[Array]
    """These are its results in the checked calls."""
    noisy: Sequence[Array]
    """These are the same results with rounding noise."""

    @property
    def peak(self) -> float:
        q = self.value.type.quantization
        return _largest(y.astype(F64) - (q.zero_point if q else 0) for y in self.known)

    @property
    def drift(self) -> float:
        with np.errstate(invalid="ignore"):
            errors = (b.astype(F64) - a for a, b in zip(self.known, self.noisy))
            return _DRIFT_MARGIN * _largest(errors)

    @property
    def varies(self) -> bool:
        first, *later = self.known
        same = (np.array_equal(y, first, equal_nan=True) for y in later)
        return not all(same) if later else self.peak > 0

    def allowed_error(self, share: float) -> Array:
        """This is for a model with floats. Plain integers get no share of their peak."""
        dtype, error = self.value.dtype, share * self.peak
        if self.value.type.is_float:
            return np.array(min(max(error, self.drift) + 1e-7, np.finfo(dtype).max), dtype)
        error = error + 2 if self.value.type.quantization else 0
        return np.array(min(max(error, self.drift), 2**62), I64)


def _note_weaknesses(
    outputs: Sequence[_Output], answers: Sequence[_Output], diagnostics: Diagnostics
) -> None:
    """Say where a wrong build might pass. `answers` leaves out state, which usually varies."""
    causes = {
        each.port.name: "the model magnifies rounding errors"
        for each in outputs
        if each.drift > _LOOSE_SHARE * each.peak
    }
    if not any(each.varies for each in answers):
        causes |= {each.port.name: "every call gives the same result" for each in answers}
    for name, cause in causes.items():
        diagnostics.note("self-test-loose", f"the self-test says little about {name!r}, as {cause}")


def _largest(arrays: Iterable[Array]) -> float:
    return max((np.abs(x).max(initial=0, where=np.isfinite(x)) for x in arrays), default=0)


def _difference(allowed: Array | None) -> str:
    """Return the C test for a wrong element."""
    if allowed is None or not allowed:
        return "found != known"
    (bound,) = c_numbers(allowed)
    if allowed.dtype.kind != "f":
        return f"(found < known ? (uint64_t)known - found : (uint64_t)found - known) > {bound}"
    return f"isnan(known) ? !isnan(found) : !(found >= known - {bound} && found <= known + {bound})"
