"""Turns a graph into statements. The writing rules emit through this."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from lstmconv import limits
from lstmconv.errors import located
from lstmconv.formats.c.schedule import with_early_updates
from lstmconv.formats.c.statements import Assign, Block, Line, Statement
from lstmconv.formats.c.tensors import Buffer, Extents, Formula, Tensor, View, literal
from lstmconv.formats.c_text import c_type
from lstmconv.ir import Array, ArrayPool, Dim, DType, Graph, Node, OpTable, Symbol, Value, dims
from lstmconv.ir.graph import next_serial
from lstmconv.ops import new_counter

Rule = Callable[..., Tensor | Sequence[Tensor]]
"""A rule takes the node, the writer and a tensor for each input. It gives the outputs."""
WRITERS = OpTable[Rule]()
writes = WRITERS.register

_MAX_COST = 16
"""A formula with more operations is stored, to keep the code readable."""
_MAX_ELEMENTS = 2**31 - 1
_UNNAMED = "constant"


class Names:
    """Hands out identifiers, each only once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._counts = Counter(taken)

    def __call__(self, wish: str) -> str:
        name = stem = re.sub(r"[\W_]+", "_", wish, flags=re.ASCII)
        while self._counts[name]:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._counts[name] += 1
        return name


class Writer:
    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self.layer = "inputs"
        """What is being written belongs to this layer."""
        self.node_starts = {0: self.layer}
        """A node of this layer starts at this statement of the main graph."""
        self.state: list[View] = []
        self.sizes: dict[Symbol, Tensor] = {}
        """These scalars hold the sizes that depend on the data."""
        self._block = self.statements
        self._arrays, self._constants = ArrayPool(), dict[int, Buffer]()

    def graph(
        self, graph: Graph, inputs: Sequence[Tensor], updates: Mapping[Value, Value] = {}
    ) -> list[Tensor]:
        """`updates` maps each new state to the old one. It is stored as soon as it is computed."""
        tensors = dict(zip(graph.inputs, inputs))

        def tensor(value: Value) -> Tensor:
            if value.data is None:
                return tensors[value]
            return self.constant(value.data)

        for node in with_early_updates(graph, updates) if updates else graph.nodes:
            self.layer = node.origin.layer or self.layer
            if self._block is self.statements:
                self.node_starts[len(self.statements)] = self.layer
            with located(node.place):
                results = self._write(node, [tensor(v) if v else None for v in node.inputs])
            for value, result in zip(node.outputs, results):
                if value in updates and not (isinstance(result, View) and result.is_whole):
                    result = self.copy(result, "next")
                is_kept = graph.uses[value] > 1 or result.cost > _MAX_COST
                tensors[value] = self.reusable(result) if is_kept else result
        return [*map(tensor, graph.outputs)]

    def _write(self, node: Node[Any], inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        if not any(value.type.size for value in node.outputs):
            return [literal(0, value.dtype, value.type.static_shape) for value in node.outputs]
        rule = WRITERS.find(node.op)
        assert rule, f"{node.op.label} reached the writer, which has no rule for it"
        results = rule(node, self, *inputs)
        return [results] if isinstance(results, Tensor) else results

    def constant(self, data: Array) -> Tensor:
        """An axis that only repeats is stored once, and a single number becomes a literal."""
        if not data.size:
            return literal(0, data.dtype, data.shape)
        stored = data
        for axis in range(data.ndim):
            first = stored.take([0], axis)
            is_repeated = stored.take([-1], axis).tobytes() == first.tobytes() and (
                stored.tobytes() == np.broadcast_to(first, stored.shape).tobytes()
            )
            stored = first if is_repeated else stored
        if stored.size == 1:
            return literal(stored.item(), data.dtype, data.shape)
        return self.table(stored).broadcast(data.shape)

    def table(self, data: Array, role: str = _UNNAMED, owner: str = "") -> View:
        """Store a constant as it is. The first role that it is given names it."""
        data = self._arrays.intern(data)
        buffer = Buffer(f"{owner or self.layer}_{role}", data.dtype, data.size, "constant", data)
        known = self._constants.setdefault(id(data), buffer)
        known.name = buffer.name if known.name.endswith(_UNNAMED) else known.name
        return known.view(data.shape)

    def scratch(self, shape: Extents, dtype: DType, role: str) -> View:
        size = int(np.prod(shape))
        limits.check(size, _MAX_ELEMENTS, "the size of an array in C", "smaller inputs")
        name = f"{self.layer}_{role.lower()}"
        return Buffer(name, dtype, size, "scratch", scope=self._block).view(shape)

    def result(self, node: Node[Any], position: int = 0) -> View:
        value = node.outputs[position]
        return self.scratch(value.type.static_shape, value.dtype, node.op.label)

    def copy(self, x: Tensor, role: str = "copy") -> View:
        self.assign(y := self.scratch(x.shape, x.dtype, role), x)
        return y

    def reusable(self, x: Tensor, role: str = "") -> Tensor:
        """Return a form of x whose elements are cheap to read many times."""
        if not isinstance(x, Formula) or not x.cost:
            return x
        source, *others = x.operands
        is_conversion = not (x.operations or others)
        if (
            is_conversion
            and isinstance(source, Tensor)
            and source.dtype.itemsize < x.dtype.itemsize
        ):
            return replace(x, operands=(self.reusable(source, role),))  # it only widens its operand
        return self.copy(x, role or x.name)

    def contiguous(self, x: Tensor) -> View:
        """Return a form of x whose address a kernel can take."""
        view = x if isinstance(x, View) and x.is_contiguous else self.copy(x, "row")
        return view.reshaped((view.size,))

    def reshaped(self, x: Tensor, shape: Extents) -> Tensor:
        with suppress(ValueError):
            return x.reshaped(shape)
        return self.copy(x).reshaped(shape)

    def assign(self, target: View, source: Tensor) -> None:
        if target.size:
            self._block.append(Assign(target, source.broadcast(target.shape)))

    def update(self, pairs: Iterable[tuple[View, Tensor]]) -> None:
        """Assign all the targets at once, although the sources may read them."""
        pairs = [(target, source) for target, source in pairs if target != source]
        changed = {target.buffer.memory for target, _ in pairs}

        def is_safe(source: Tensor) -> bool:
            return changed.isdisjoint(view.buffer for view in source.views())

        sources = [source if is_safe(source) else self.copy(source, "next") for _, source in pairs]
        for (target, _), source in zip(pairs, sources):
            self.assign(target, source)

    def line(self, template: str, *operands: Tensor | Dim, writes: Sequence[View] = ()) -> None:
        self._block.append(Line(template, operands, writes))

    def variable(self, role: str, start: Tensor) -> Dim:
        """Declare an integer that can be used as an index. It lasts for the present rule."""
        variable = Symbol(f"{role} {next_serial()}").dim
        self.line(f"{c_type(start.dtype)} {{0}} = {{1}};", variable, start)
        return variable

    def checked(self, index: Tensor, low: int, high: int) -> Dim:
        """Fail the call unless the scalar is in this range, which includes both ends."""
        variable = self.variable("index", index)
        test = f"if ({{0}} < {low} || {{0}} > {high}) return 1;"
        self._block.append(Line(test, [variable], kept=self.state, may_fail=True))
        return variable

    @contextmanager
    def block(
        self, head: str, *operands: Tensor | Dim, counter: Symbol | None = None
    ) -> Iterator[None]:
        outer, block = self._block, Block(Line(head, operands), counter)
        outer.append(block)
        self._block = block.body
        yield
        self._block = outer

    @contextmanager
    def repeat(self, trips: int | Tensor, counter: Symbol | None = None) -> Iterator[Dim]:
        """Write a loop, and yield its counter. One trip needs none, unless the counter is given."""
        if trips == 1 and not counter:
            yield 0
            return
        counter = counter or new_counter()
        with (
            self.block("for (int {0} = 0; {0} < {1}; {0}++)", counter.dim, trips, counter=counter),
            dims.counting(counter, trips if isinstance(trips, int) else None),
        ):
            yield counter.dim

    @contextmanager
    def positions(self, shape: Extents) -> Iterator[list[Dim]]:
        with ExitStack() as loops:
            yield [loops.enter_context(self.repeat(size)) for size in shape]

    def formula(
        self, result: Value, template: str, *operands: Tensor | Buffer, **facts: Any
    ) -> Formula:
        """Compute each element of `result` from the operands, which broadcast to its shape."""
        shape, size = result.type.static_shape, result.type.size

        def spread(x: Tensor) -> Tensor:
            return (x if x.size == size else self.reusable(x)).broadcast(shape)

        given = tuple(spread(x) if isinstance(x, Tensor) else x for x in operands)
        name = result.producer.op.label if result.producer else ""
        return Formula(shape, result.dtype, template, given, name=name, **facts)
