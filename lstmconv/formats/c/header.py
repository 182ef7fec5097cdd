"""Writes the header, which declares the ports, the context and the calls."""

from collections.abc import Iterator

import numpy as np

from lstmconv.executor import filled
from lstmconv.formats.c.program import Program
from lstmconv.formats.c.source import OPENING, call, parameters
from lstmconv.formats.c_text import c_numbers, c_string, c_type
from lstmconv.ir import F32, Model, Port, Value
from lstmconv.passes.footprint import Footprint

_TEXT = """\
/* Its constants take {used.weight_bytes:,} bytes of flash.
   Its context takes {used.ram_bytes:,} bytes of RAM.
   A call does {used.macs:,} multiply-accumulates. */
#ifndef {NAME}_STANDALONE_H
#define {NAME}_STANDALONE_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* An array has SIZE elements in row-major order. Each means SCALE * (element - ZERO_POINT). */

{ports}

/* This is all of the model's RAM. Each stream needs its own, and a copy goes on from there. */
typedef struct {name}_context {{
{members}
}} {name}_context;

/* Call this before the first run, and to start a new stream. */
void {name}_reset({name}_context *context);

/* Returns 0, or 1 if an index or a length is outside its range. The state is then as it was.
   No two arrays may overlap, except that a state's input and output may be the same array. */
{run};

#ifdef {NAME}_SELF_TEST
typedef struct {name}_self_test_memory {{
  {name}_context context;
{results}
}} {name}_self_test_memory;

/* Makes calls whose results are known. Returns 0, or the number of the first wrong one. */
int {name}_self_test({name}_self_test_memory *memory);
#endif

#ifdef __cplusplus
}}
#endif

#endif
"""


def header_text(model: Model, program: Program, used: Footprint) -> str:
    name, ports = program.prefix, parameters([*program.inputs, *program.outputs])
    return OPENING + _TEXT.format(
        name=name,
        NAME=name.upper(),
        used=used,
        ports="\n\n".join(_ports(model, name.upper())),
        members="\n".join(f"  {c_type(m.dtype)} {m.name}[{m.size}];" for m in program.members),
        run=call(f"int {name}_run", [f"{name}_context *context", *ports]),
        results="\n".join(f"  {c_type(b.dtype)} {b.name}[{b.size or 1}];" for b in program.outputs),
    )


def _ports(model: Model, prefix: str) -> Iterator[str]:
    for k, (port, value) in enumerate(zip(model.inputs, model.input_values)):
        lines = _port(f"{prefix}_INPUT_{k}", port, value)
        if k in model.state_pairs:
            start = filled(model.initial_input(k), value.type.static_shape, value.type)
            listed = ", ".join(c_numbers(start)) if start.any() else "0"
            lines.append(
                f"/* It starts as INITIAL, and then takes output {model.state_pairs[k]}. */"
            )
            lines.append(f"#define {prefix}_INPUT_{k}_INITIAL {{{listed}}}")
        yield "\n".join(lines)
    for k, (port, value) in enumerate(zip(model.outputs, model.output_values)):
        yield "\n".join(_port(f"{prefix}_OUTPUT_{k}", port, value))


def _port(prefix: str, port: Port, value: Value) -> list[str]:
    q = value.type.quantization
    macros = {"TYPE": c_type(value.dtype), "SIZE": str(value.type.size)}
    scales = c_numbers(np.array(q.scales if q else 1, F32))
    zero_points = [str(each) for each in q.zero_points] if q else ["0"]
    if value.type.is_per_channel:
        macros |= {
            "SCALES": f"{{{', '.join(scales)}}}",
            "ZERO_POINTS": f"{{{', '.join(zero_points)}}}",
        }
    else:
        macros |= {"SCALE": scales[0], "ZERO_POINT": f"({zero_points[0]})"}
    axis = f", with a scale for each index of axis {q.axis}" if q and q.axis is not None else ""
    comment = f"/* {c_string(port.name)} has the shape {list(value.shape)}{axis}. */"
    return [comment, *(f"#define {prefix}_{key} {text}" for key, text in macros.items())]
