"""Writes the source file: the kernels, the constants, a function for each layer, and the calls."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TextIO

from lstmconv.formats.c import library
from lstmconv.formats.c.printer import WIDTH, Printer
from lstmconv.formats.c.program import Program, pool_name
from lstmconv.formats.c.statements import Statement
from lstmconv.formats.c.tensors import Buffer
from lstmconv.formats.c.writer import Names
from lstmconv.formats.c_text import c_numbers, c_type
from lstmconv.ir import I8, Array

OPENING = "/* A standalone model, written by lstmconv. */\n"
_INCLUDES = """\
#include "{header}"

#include <limits.h>
{math}
#if INT_MAX < 2147483647
#error "this model's indices need an int of 32 bits"
#endif
"""
_BLOCK_ELEMENTS = 1 << 16


def parameters(buffers: Iterable[Buffer]) -> list[str]:
    return [f"{'const ' * (b.kind == 'input')}{c_type(b.dtype)} *{b.name}" for b in buffers]


def call(opening: str, arguments: Iterable[str]) -> str:
    """Write a call or a signature, on one line if it fits."""
    arguments = list(arguments)
    line = f"{opening}({', '.join(arguments)})"
    indent = " " * (4 + len(opening) - len(opening.lstrip()))
    listed = f",\n{indent}".join(arguments)
    return line if len(line) < WIDTH - 2 else f"{opening}(\n{indent}{listed})"


def write_array(file: TextIO, name: str, data: Array, is_aligned: bool = False) -> None:
    flat, aligned = data.ravel(), " WORD_ALIGNED" * is_aligned
    file.write(f"\nstatic const {c_type(data.dtype)} {name}[{flat.size}]{aligned} = {{\n")
    count = 4 if data.dtype.kind == "f" else 16 if data.itemsize == 1 else 8
    for start in range(0, flat.size, _BLOCK_ELEMENTS):
        numbers = c_numbers(flat[start : start + _BLOCK_ELEMENTS])
        rows = (", ".join(numbers[k : k + count]) for k in range(0, len(numbers), count))
        file.write("".join(f"  {row},\n" for row in rows))
    file.write("};\n")


class _Body(NamedTuple):
    lines: list[str]
    parameters: dict[str, str]
    """This gives the declaration of each by its name."""
    may_fail: bool


class Source:
    def __init__(self, program: Program, names: Names) -> None:
        self._program, self._names = program, names
        self._ports = [*program.inputs, *program.outputs]
        self._known = {buffer: buffer.name for buffer in (*self._ports, *program.state)}
        self._context = f"{program.prefix}_context *restrict context"
        self._functions = [*self._all_functions()]

    @property
    def constants(self) -> dict[str, Array]:
        return {
            name: buffer.data for buffer, name in self._known.items() if buffer.data is not None
        }

    @property
    def has_floats(self) -> bool:
        is_stored = any(buffer.dtype.kind == "f" for buffer in self._known)
        return is_stored or bool(re.search(r"\b(float|double)\b", "".join(self._functions)))

    def write(self, file: TextIO, header: str) -> None:
        words = library.words_of("".join(self._functions))
        words |= {"WORD_ALIGNED"} if any(x.dtype == I8 for x in self.constants.values()) else set()
        file.write(
            OPENING + _INCLUDES.format(header=header, math="#include <math.h>\n" * self.has_floats)
        )
        file.writelines(f"\n{kernel}\n" for kernel in library.kernels_for(words))
        for name, data in self.constants.items():
            write_array(file, name, data, is_aligned=data.dtype == I8)
        file.writelines(f"\n{function}\n" for function in self._functions)

    def _all_functions(self) -> Iterator[str]:
        program, calls, used = self._program, [], set[str]()
        for layer, statements in program.parts:
            lines, arguments, may_fail = self._body(statements)
            if not lines:
                continue
            name = self._names(f"run_{layer}")
            opening = f"static {'int' if may_fail else 'void'} {name}"
            yield _function(
                call(opening, arguments.values()), [*lines, *["  return 0;"] * may_fail]
            )
            checked = call(f"  if ({name}", arguments) + ") return 1;"
            calls.append(checked if may_fail else call(f"  {name}", arguments) + ";")
            used.update(arguments)
        lines = self._body(program.reset).lines
        opening = f"void {program.prefix}_reset({self._context})"
        yield _function(opening, lines or ["  (void)context;"])
        every = ("context", *(buffer.name for buffer in self._ports))
        unused = [f"  (void){name};" for name in every if name not in used]
        opening = call(f"int {program.prefix}_run", [self._context, *parameters(self._ports)])
        yield _function(opening, [*unused, *calls, "  return 0;"])

    def _body(self, statements: Sequence[Statement]) -> _Body:
        printer = Printer(self._names, self._known)
        printer.print(statements)
        pointers = [
            f"  {c_type(buffer.dtype)} *const {name} = context->{self._place(buffer)};"
            for buffer, name in printer.buffers.items()
            if buffer.kind in ("state", "scratch")
        ]
        ports = [buffer for buffer in self._ports if buffer in printer.buffers]
        declared = dict(zip((buffer.name for buffer in ports), parameters(ports)))
        context = {"context": self._context} if pointers else {}
        return _Body(pointers + printer.lines, context | declared, printer.may_fail)

    def _place(self, buffer: Buffer) -> str:
        if buffer.kind == "state":
            return buffer.name
        offset = self._program.memory.offsets[buffer]
        return pool_name(buffer.dtype) + f" + {offset}" * bool(offset)


def _function(signature: str, lines: Sequence[str]) -> str:
    return "\n".join([f"{signature} {{", *lines, "}"])
