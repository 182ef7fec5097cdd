"""Prints statements as C."""

import math
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from lstmconv.formats.c.statements import Assign, Block, Statement
from lstmconv.formats.c.tensors import Buffer, Formula, Operand, Reduction, Tensor, View
from lstmconv.formats.c.writer import Names
from lstmconv.formats.c_text import c_type
from lstmconv.ir import Dim, Symbol, dims
from lstmconv.ops import new_counter

WIDTH = 100
_LONG = 32
"""A longer operand is put into a variable, to keep the lines short."""
_SMALL_WINDOW = 9
_COUNTERS = "ijklmnpq"
_PLACEHOLDER = re.compile(r"\{(\d+)\}")
_BRACKETS = re.compile(r"\([^()]*\)|\[[^\[\]]*\]")


class Printer:
    """Prints the body of one function."""

    def __init__(self, names: Names, known: dict[Buffer, str]) -> None:
        """`known` holds the buffers that have names so far. All functions share it."""
        self.lines: list[str] = []
        self.buffers: dict[Buffer, str] = {}
        """The body uses these."""
        self.may_fail = False
        self._names, self._known, self._locals = names, known, Counter[str]()
        self._variables: dict[Symbol, str] = {}
        self._depth = self._loops = 0

    def print(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, Assign):
                self._assign(statement)
            elif isinstance(statement, Block):
                head = statement.head
                with self._block(head.template, head.operands, statement.counter):
                    self.print(statement.body)
            else:
                self.may_fail |= statement.may_fail
                self._add(self._filled(statement.template, statement.operands))

    def _add(self, text: str) -> None:
        for line in text.splitlines():
            indent = "  " * (self._depth + 1)
            self.lines += textwrap.wrap(
                line,
                WIDTH,
                initial_indent=indent,
                subsequent_indent=indent + " " * 4,
                break_long_words=False,
                break_on_hyphens=False,
            )

    @contextmanager
    def _block(
        self, head: str, operands: Sequence[Operand], counter: Symbol | None
    ) -> Iterator[None]:
        if counter:
            round_, letter = divmod(self._loops, len(_COUNTERS))
            self._variables[counter] = _COUNTERS[letter] * (round_ + 1)
        if head == "else":
            self.lines[-1] += " else {"
        else:
            self._add(self._filled(head, operands) + " {")
        self._depth, self._loops = self._depth + 1, self._loops + bool(counter)
        yield
        self._depth, self._loops = self._depth - 1, self._loops - bool(counter)
        self._add("}")

    @contextmanager
    def _loops_over(
        self, counters: Iterable[tuple[Symbol, int]], prefix: str = ""
    ) -> Iterator[None]:
        with ExitStack() as loops:
            for counter, trips in counters:
                head = f"{prefix}for (int {{0}} = 0; {{0}} < {trips}; {{0}}++)"
                loops.enter_context(self._block(head, [counter.dim], counter))
            yield

    def _assign(self, statement: Assign) -> None:
        if statement.does_nothing:
            return
        target, source = statement.target, statement.source
        for axis in reversed(range(1, len(target.shape))):  # fewer, longer loops are faster
            *outer, size, inner = target.shape[: axis + 1]
            merged = (*outer, size * inner, *target.shape[axis + 1 :])
            with suppress(ValueError):
                target, source = target.reshaped(merged), source.reshaped(merged)
        counters = [(new_counter(), size) for size in target.shape]
        index = [counter.dim if size > 1 else 0 for counter, size in counters]
        with self._loops_over(each for each in counters if each[1] > 1):
            self._add(self._filled("{0} = {1};", [target.at(*index), source.at(*index)]))

    def _filled(self, template: str, operands: Sequence[Operand]) -> str:
        texts = [*map(self._expression, operands)]

        def fill(found: re.Match[str]) -> str:
            text, before, after = (
                texts[int(found[1])],
                template[: found.start()],
                template[found.end() :],
            )
            is_alone = before.endswith(("(", "[", ", ", " = ")) and after.startswith((*")],;",))
            return text if is_alone or _is_atom(text) else f"({text})"

        return _PLACEHOLDER.sub(fill, template)

    def _expression(self, x: Operand) -> str:
        if isinstance(x, View):
            view = x.placed()
            name, offset = self._name(view.buffer), self._size(view.offset)
            return f"{name}[{offset}]" if not x.shape else f"{name} + {offset}".removesuffix(" + 0")
        if isinstance(x, Reduction):
            start, term = x.operands
            total = Formula(
                (), x.dtype, self._declare(c_type(x.dtype), "total", self._expression(start))
            )
            step = Formula((), x.dtype, x.template, (total, term))
            (*outer, last), count = x.counters, math.prod(trips for _, trips in x.counters)
            # A product is too little work for a trip. A small window is unrolled whole.
            unrolled = "UNROLLED " * (isinstance(term, Tensor) and term.cost <= 1)
            with (
                self._loops_over(outer, unrolled * (count <= _SMALL_WINDOW)),
                self._loops_over([last], unrolled),
            ):
                self._add(self._filled("{0} = {1};", [total, step]))
            return self._expression(total)
        if isinstance(x, Formula):
            return self._filled(x.template, [*self._evaluated_once(x)])
        assert not isinstance(x, Tensor)
        return self._name(x) if isinstance(x, Buffer) else self._size(x)

    def _evaluated_once(self, formula: Formula) -> Iterator[Operand]:
        for k, x in enumerate(formula.operands):
            is_literal = isinstance(x, Formula) and not x.operands
            if not isinstance(x, Tensor) or (is_literal and not formula.compares_integers):
                yield x
                continue
            text, name = self._expression(x), x.name if isinstance(x, Formula) else "element"
            is_computed = not _is_plain(text)
            is_repeated = is_computed and formula.template.count(f"{{{k}}}") > 1
            if is_repeated or formula.compares_integers or (is_computed and len(text) > _LONG):
                text = self._declare(f"const {c_type(x.dtype)}", name, text)
            yield Formula((), x.dtype, text)

    def _declare(self, type_: str, role: str, text: str) -> str:
        name = self._local(role)
        self._add(f"{type_} {name} = {text};")
        return name

    def _local(self, role: str) -> str:
        """The number keeps a variable apart from the keywords, and from names such as exp."""
        self._locals[role] += 1
        return f"{role.lower()}_{self._locals[role]}"

    def _name(self, buffer: Buffer) -> str:
        if buffer not in self._known:
            self._known[buffer] = self._names(buffer.name)
        return self.buffers.setdefault(buffer, self._known[buffer])

    def _size(self, size: Dim) -> str:
        if isinstance(size, int):
            return str(size)
        terms = sorted(size.terms, key=lambda term: (term[1] < 0, not term[0], -abs(term[1])))
        products = (
            " * ".join([*[str(factor)] * (factor != 1 or not atoms), *map(self._variable, atoms)])
            for atoms, factor in terms
        )
        return " + ".join(products).replace("+ -1 * ", "- ").replace("+ -", "- ")

    def _variable(self, symbol: dims.Atom) -> str:
        assert isinstance(symbol, Symbol)
        if symbol not in self._variables:
            self._variables[symbol] = self._local(symbol.name.partition(" ")[0])
        return self._variables[symbol]


def _is_plain(text: str) -> bool:
    """Say whether an expression only names a variable or an element."""
    return bool(re.fullmatch(r"\w+(\[[^\]]*\])?", text))


def _is_atom(text: str) -> bool:
    """Say whether an expression needs no parentheses as an operand."""
    count = 1
    while count:
        text, count = _BRACKETS.subn("", text)
    return " " not in text and not text.startswith(("-", "!"))
