"""Writes the self-test: a few calls, and the results that the executor gave for them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TextIO

import numpy as np

from lstmconv.errors import Error
from lstmconv.executor import Executor
from lstmconv.formats.c.program import Program
from lstmconv.formats.c.source import call, write_array
from lstmconv.formats.c.writer import Names
from lstmconv.formats.c_text import c_numbers, c_type
from lstmconv.ir import Array, Model, Value

_FLOAT_SHARE, _MIXED_SHARE = 1e-3, 0.05
"""An output may be off by this share of its peak. Behind a float, a rounding may go either way."""
_TEST = """
int {name}_self_test({name}_self_test_memory *memory) {{
  {name}_reset(&memory->context);
  for (int call = 0; call < {calls}; call++) {{
{run} != 0) return call + 1;
{checks}
  }}
  return 0;
}}
#endif
"""
_CHECK = """\
    for (int i = 0; i < {size}; i++) {{
      const {type} found = memory->{output}[i], known = {known}[{size} * call + i];
      if ({differs}) return call + 1;
    }}"""


def write_self_test(
    file: TextIO, model: Model, program: Program, calls: Sequence[Sequence[Array]], names: Names
) -> None:
    """A model with no floats must give these results exactly."""
    file.write(f"\n#ifdef {program.prefix.upper()}_SELF_TEST")
    if not (results := [*_results(model, calls)]):
        file.write('\n#error "lstmconv found no input that this model takes"\n#endif\n')
        return

    def table(name: str, column: Sequence[Array]) -> str:
        data = np.array(column[: len(results)])
        write_array(file, name := names(name), data if data.size else np.zeros(1, data.dtype))
        return name

    arguments = [
        f"{table(f'test_{buffer.name}', column)} + {buffer.size} * call"
        for buffer, column in zip(program.inputs, zip(*calls))
    ]
    arguments += (f"memory->{buffer.name}" for buffer in program.outputs)
    outputs = zip(model.outputs, model.output_values, program.outputs, zip(*results))
    checks = [
        _CHECK.format(
            size=buffer.size,
            type=c_type(buffer.dtype),
            output=buffer.name,
            known=table(f"test_{buffer.name}", column),
            differs=_difference(model, value, np.array(column)),
        )
        for port, value, buffer, column in outputs
        if not port.scratch
    ]
    run = call(f"    if ({program.prefix}_run", ["&memory->context", *arguments])
    file.write(
        _TEST.format(name=program.prefix, calls=len(results), run=run, checks="\n".join(checks))
    )


def _results(model: Model, calls: Sequence[Sequence[Array]]) -> Iterator[list[Array]]:
    """Stop at a call that the model cannot take."""
    execute, names = Executor(model), [port.name for port in model.inputs]
    with suppress(Error):
        for arrays in calls:
            results = execute(dict(zip(names, arrays)))
            yield [results[port.name] for port in model.outputs]


def _difference(model: Model, output: Value, known: Array) -> str:
    """Return the C test for a wrong element."""
    graph, q = model.graph, output.type.quantization
    values = [*graph.inputs, *(value for node in graph.walk() for value in node.outputs)]
    if not any(value.type.is_float for value in values) or not (q or output.type.is_float):
        return "found != known"
    share = _MIXED_SHARE if graph.rounds else _FLOAT_SHARE
    sizes = np.abs(known.astype(float) - (q.zero_point if q else 0))
    most = share * sizes.max(initial=0, where=np.isfinite(sizes))
    if q:
        return f"found < known - {int(most) + 2} || found > known + {int(most) + 2}"
    (bound,) = c_numbers(np.array(most + 1e-7, known.dtype))
    return f"isnan(known) ? !isnan(found) : !(found >= known - {bound} && found <= known + {bound})"
