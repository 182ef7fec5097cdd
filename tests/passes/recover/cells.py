"""Cells decomposed into elementary ops, in the many ways that exporters and people write them."""

from dataclasses import dataclass

import numpy as np

from lstmconv import ops
from lstmconv.ir import F16, F32, Graph, Model, Port, Symbol, TensorType, Value, constant, rule
from lstmconv.passes.simplify import RULES, simplify

INPUTS, UNITS = 3, 4
DYNAMIC_BATCH, DYNAMIC_STEPS = Symbol("batch").dim, Symbol("steps").dim

GATE_FUNCTIONS = {
    "sigmoid": ops.sigmoid,
    "by_tanh": lambda z: ops.add(ops.mul(ops.tanh(ops.mul(z, 0.5)), 0.5), 0.5),
    "by_exp": lambda z: ops.div(1, ops.add(ops.exp(ops.neg(z)), 1)),
    "keras2_hard": lambda z: ops.maximum(ops.minimum(ops.add(ops.mul(z, 0.2), 0.5), 1), 0),
    "keras3_hard": lambda z: ops.mul(ops.relu6(ops.add(z, 3)), 1 / 6),
}
MIXES = {
    "products": lambda z, old, new: ops.add(ops.mul(z, old), ops.mul(ops.sub(1, z), new)),
    "from_new": lambda z, old, new: ops.add(ops.mul(ops.sub(old, new), z), new),
    "from_old": lambda z, old, new: ops.add(old, ops.mul(z, ops.sub(new, old))),
    "subtracted": lambda z, old, new: ops.sub(old, ops.mul(z, ops.sub(old, new))),
}


@dataclass(frozen=True)
class Style:
    kind: str = "lstm"
    """lstm, coupled, gru, gru_reset_before or rnn"""
    products: str = "separate"
    """separate, joined, per_gate, batched, columns or conv"""
    cut: str = "blocks"
    """How gates leave the packed product: blocks, axis or interleaved."""
    order: tuple[int, ...] = (0, 1, 2, 3)
    gate: str = "sigmoid"
    squash: ops.Activation = ops.TANH
    mix: str = "products"
    forget_bias: float = 0
    peepholes: bool = False
    bias: bool = True
    half: bool = False
    """Weights are float16 behind a `Dequantize`."""


class Cell:
    """Call it with x and the states for the next states. Weights are made on first use."""

    def __init__(self, style=None, seed=0):
        self.style = style or Style()
        self.random = np.random.default_rng(seed)
        self.weights = {}

    @property
    def state_count(self):
        return 2 if self.style.kind in ("lstm", "coupled") else 1

    def weight(self, name, *shape):
        if name not in self.weights:
            data = self.random.uniform(-0.7, 0.7, shape)
            half = self.style.half
            self.weights[name] = (
                ops.dequantize(constant(data, F16)) if half else constant(data, F32)
            )
        return self.weights[name]

    def linear(self, name, x, count):
        """`count` gates' worth of x times a matrix, plus a bias."""
        style, width = self.style, x.shape[-1]
        if style.products == "per_gate":
            matrices = (self.weight((name, k), width, UNITS) for k in range(count))
            parts = [ops.matmul(x, matrix) for matrix in matrices]
            return [self.biased((name, k), part) for k, part in enumerate(parts)]
        if style.products == "batched":
            z = self.biased(name, ops.matmul(x, self.weight(name, count, width, UNITS)))
            return [ops.pick(z, 0, k) for k in range(count)]
        matrix = self.weight(name, count * UNITS, width)
        if style.products == "columns":
            z = ops.transpose(ops.matmul(matrix, ops.transpose(x, (1, 0))), (1, 0))
        elif style.products == "conv":
            conv = ops.Conv((1,), (1,), (1,), (0,), (0,))
            z = ops.squeeze(conv(ops.unsqueeze(x, 1), ops.unsqueeze(matrix, 1), None), 1)
        else:
            z = ops.dense(x, matrix)
        return self.gates(self.biased(name, z), count)

    def biased(self, name, z):
        return ops.add(z, self.weight((name, "bias"), z.shape[-1])) if self.style.bias else z

    def gates(self, z, count):
        if self.style.cut == "blocks":
            return ops.split(z, -1, count)
        axis, tail = (-2, (count, UNITS)) if self.style.cut == "axis" else (-1, (UNITS, count))
        return [ops.pick(ops.reshape(z, (*z.shape[:-1], *tail)), axis, k) for k in range(count)]

    def arguments(self, name, x, h, count):
        if self.style.products == "joined":
            return self.linear(name, ops.concat([x, h], -1), count)
        pairs = zip(self.linear((name, "x"), x, count), self.linear((name, "h"), h, count))
        return [ops.add(a, b) for a, b in pairs]

    def open(self, z, name="", c=None):
        if c is not None and self.style.peepholes:
            z = ops.add(z, ops.mul(self.weight(name, UNITS), c))
        return GATE_FUNCTIONS[self.style.gate](z)

    def __call__(self, x, state):
        return getattr(self, self.style.kind)(x, *state)

    def lstm(self, x, h, c):
        z = self.arguments("all", x, h, 4)
        i, f, g, o = (z[k] for k in self.style.order)
        f = ops.add(f, self.style.forget_bias) if self.style.forget_bias else f
        kept = ops.mul(self.open(f, "pf", c), c)
        return self.shown(o, ops.add(kept, ops.mul(self.open(i, "pi", c), self.style.squash(g))))

    def coupled(self, x, h, c):
        f, g, o = self.arguments("all", x, h, 3)
        return self.shown(o, MIXES[self.style.mix](self.open(f, "pf", c), c, self.style.squash(g)))

    def shown(self, o, c):
        return ops.mul(self.style.squash(c), self.open(o, "po", c)), c

    def gru(self, x, h):
        z, r = map(self.open, self.arguments("gates", x, h, 2))
        n = ops.add(self.linear("nx", x, 1)[0], ops.mul(r, self.linear("nh", h, 1)[0]))
        return (MIXES[self.style.mix](z, h, self.style.squash(n)),)

    def gru_reset_before(self, x, h):
        r, z = map(self.open, self.arguments("gates", x, h, 2))
        (n,) = self.arguments("n", x, ops.mul(h, r), 1)
        return (MIXES[self.style.mix](z, h, self.style.squash(n)),)

    def rnn(self, x, h):
        return (self.style.squash(self.arguments("all", x, h, 1)[0]),)


class Stack:
    """Cells applied one above the other within each step."""

    def __init__(self, *cells):
        self.cells = cells
        self.state_count = sum(cell.state_count for cell in cells)

    def __call__(self, x, state):
        after = []
        for cell in self.cells:
            own = cell(x, state[-len(after) - cell.state_count :][: cell.state_count])
            x, after = own[0], [*own, *after]
        return after


def tensor(*shape, dtype=F32):
    return Value(TensorType(dtype, shape))


def unrolled(cell, x, state, backwards=False):
    """Every step's h, then the last states, for a batch-major x."""
    rows = {}
    for t in range(x.shape[1])[:: -1 if backwards else 1]:
        state = cell(ops.pick(x, 1, t), state)
        rows[t] = state[0]
    return ops.stack([rows[t] for t in sorted(rows)], 1), *state


def looped(cell, x, state, backwards=False):
    counter, steps = ops.new_counter(), x.shape[1]

    def step(before):
        after = cell(ops.pick(x, 1, steps - 1 - counter.dim if backwards else counter.dim), before)
        return *after, after[0]

    *state, y = ops.loop(counter, steps, state, step)
    return ops.move_axis(ops.reverse(y, 0) if backwards else y, 0, 1), *state


@rule(ops.Binary)
def _drop_products_with_zero(node, uses):
    is_zero = node.op == ops.mul and any(map(ops.is_zero, node.operands))
    return ops.zeros(node.output.shape, node.output.dtype) if is_zero else None


def folded(model):
    """As Google's converter leaves it: a zero state takes whole gates out of the first step."""
    return simplify(model, [_drop_products_with_zero, *RULES])


def start(cell, batch, how):
    """Initial states that are `given` as inputs, `zero` or `learned`."""
    count = cell.state_count
    if how == "given":
        return [tensor(batch, UNITS) for _ in range(count)]
    rows = np.random.default_rng(7).uniform(-1, 1, (count, UNITS)) * (how == "learned")
    return [ops.broadcast(constant(row, F32), (batch, UNITS)) for row in rows]


def model_of(inputs, outputs):
    inputs = tuple(value for value in inputs if value.producer is None and value.data is None)
    return Model(
        Graph(inputs, tuple(outputs)),
        tuple(Port(f"in{index}") for index in range(len(inputs))),
        tuple(Port(f"out{index}") for index in range(len(outputs))),
    )


def layer(cell, walk=unrolled, how="zero", batch=2, steps=4, backwards=False):
    x, state = tensor(batch, steps, INPUTS), start(cell, batch, how)
    return model_of([x, *state], walk(cell, x, state, backwards))


def layers(model):
    """Each recurrent op's name and number of steps."""
    found = model.graph.find(ops.Recurrent)
    return [(node.op.label, node.input.shape[node.op.time_axis]) for node in found]


def leftovers(model):
    """The names of the other ops that compute something."""
    idle = ops.Recurrent | ops.Movement | ops.Dequantize
    return [node.op.label for node in model.graph.walk() if not isinstance(node.op, idle)]
