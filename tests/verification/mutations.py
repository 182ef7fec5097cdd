"""The damage that converters really do."""

from dataclasses import replace

from lstmconv import ops
from lstmconv.ir import constant, transform
from lstmconv.ops import Recurrent, operands_of


def in_layer(number, edit):
    def mutate(model):
        layer = model.graph.find(Recurrent)[number]

        def visit(node, inputs):
            return edit(node.op, node.op.name(inputs)) if node is layer else None

        return model.with_graph(transform(model.graph, visit))

    return mutate


def operand(name, change, number=0):
    return in_layer(number, lambda op, o: op.on(replace(o, **{name: change(getattr(o, name))})))


def attributes(**changes):
    return in_layer(0, lambda op, o: replace(op, **changes).on(o))


def gates_swapped(a, b, number=0):
    def swap(gates):
        return tuple(gates[{a: b, b: a}.get(k, k)] for k in range(4))

    def edit(op, o):
        return op.on(
            replace(o, weights=swap(o.weights), recurrent=swap(o.recurrent), bias=swap(o.bias))
        )

    return in_layer(number, edit)


def halved(gates):
    return tuple(constant(gate.data / 2) for gate in gates)


def one_changed(gates):
    data = gates[1].data.copy()
    data[2, 1] += 0.1
    return gates[0], constant(data), *gates[2:]


def directions_swapped(model):
    layers = model.graph.find(Recurrent)
    mates = dict(zip(layers, reversed(layers)))

    def visit(node, inputs):
        return node.op.on(replace(operands_of(mates[node]), x=inputs[0])) if node in mates else None

    return model.with_graph(transform(model.graph, visit))


def output_reversed(op, o):
    y, *states = op.on(o)
    return ops.narrow(y, op.time_axis, 13, 14, -1), *states


def final_states_swapped(op, o):
    y, h, c = op.on(o)
    return y, c, h
