"""Prints a graph as text, for debugging and for tests."""

from collections.abc import Container, Iterator
from dataclasses import fields
from typing import Any

from lstmconv.ir.graph import Graph, Node, Op, Value


def format_graph(graph: Graph) -> str:
    return "\n".join(_lines(graph, {}))


def format_op(node: Node[Any], hidden: Container[str] = ()) -> str:
    """Name a node's op, with its attributes and its single numbers."""
    numbers = (
        f"{v.data.item():g}" for v in node.operands if v.data is not None and v.data.size == 1
    )
    details = ", ".join([*numbers, *_attributes(node.op, hidden)])
    return f"{node.op.label}({details})" if details else node.op.label


def _lines(graph: Graph, names: dict[Value, str]) -> Iterator[str]:
    def name(value: Value | None) -> str:
        if value is None:
            return "_"
        if value.data is not None:
            return str(value.data.tolist() if value.data.size <= 4 else value.type)
        return names.setdefault(value, f"%{len(names)}")

    def declared(values: tuple[Value, ...]) -> str:
        return ", ".join(f"{name(value)}: {value.type}" for value in values)

    yield f"graph({declared(graph.inputs)})"
    for node in graph.nodes:
        arguments = ", ".join([*map(name, node.inputs), *_attributes(node.op)])
        yield f"  {declared(node.outputs)} = {node.op.label}({arguments})"
        for body in node.op.graphs:
            yield from (f"    {line}" for line in _lines(body, names))
    yield f"  return {', '.join(map(name, graph.outputs))}"


def _attributes(op: Op, hidden: Container[str] = ()) -> Iterator[str]:
    for field in fields(op):
        value = getattr(op, field.name)
        is_shown_elsewhere = (
            field.name == "kind" or field.name in hidden or isinstance(value, Graph)
        )
        if field.repr and not is_shown_elsewhere and value != field.default:
            yield f"{field.name}={value}"
