"""Random stacks of layers along time, as ONNX files, and a caller that streams them."""

import random

import numpy as np

import lstmconv
from tests.support import OnnxRuntime, assert_same, normal, onnx_file, runtime

WIDTH = 3
LSTM = ("LSTM", 4)


class Stack:
    """Tensors are [batch, channels, time]."""

    def __init__(self, seed=0):
        self.random = random.Random(seed)
        self.lines, self.weights = [], {}
        self.stride = 1
        """The frames of a call must be a multiple of this."""

    def node(self, op, *inputs, outputs=1):
        name = f"v{len(self.lines)}"
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        results = [name, *(f"{name}_{k}" for k in range(1, outputs))]
        self.lines.append(f"{', '.join(results)} = {op}({', '.join(names)})")
        return name

    def constant(self, array):
        self.weights[name := f"w{len(self.weights)}"] = np.asarray(array)
        return name

    def weight(self, *shape):
        return normal(*shape, seed=len(self.weights), scale=0.5)

    def window(self, dilates=True):
        kernel, stride = self.random.randint(1, 4), self.random.choice([1, 1, 2, 3])
        gap = self.random.choice([1, 1, 2]) if dilates else 1
        pads = [self.random.randrange(kernel) for _ in range(2)]
        text = f"kernel_shape = [{kernel}], strides = [{stride}], pads = {pads}"
        return kernel, stride, text + f", dilations = [{gap}]" * dilates

    def conv(self, x):
        kernel, stride, window = self.window()
        self.stride *= stride
        return self.node(
            f"Conv <{window}>", x, self.weight(WIDTH, WIDTH, kernel), self.weight(WIDTH)
        )

    def transposed(self, x):
        kernel, _, window = self.window()
        weights = self.weight(WIDTH, WIDTH, kernel), self.weight(WIDTH)
        return self.node(f"ConvTranspose <{window}>", x, *weights)

    def pool(self, x):
        _, stride, window = self.window(dilates=False)
        self.stride *= stride
        return self.node(f"{self.random.choice(['Max', 'Average'])}Pool <{window}>", x)

    def cell(self, x, kind=None, attributes=""):
        kind, gates = kind or self.random.choice([("LSTM", 4), ("LSTM", 4), ("GRU", 3)])
        weights = [self.weight(1, gates * WIDTH, WIDTH) for _ in range(2)]
        x = self.node("Transpose <perm = [2, 0, 1]>", x)
        op = f"{kind} <hidden_size = {WIDTH}{attributes}>"
        y = self.node(op, x, *weights, self.weight(1, 2 * gates * WIDTH))
        return self.node("Transpose <perm = [1, 2, 0]>", self.node("Squeeze", y, [1]))

    def skip(self, x):
        before = self.random.randrange(3)
        y = self.node(f"Conv <pads = [{before}, {2 - before}]>", x, self.weight(WIDTH, WIDTH, 3))
        return self.node("Add", x, self.node("Tanh", y))

    def pad(self, x):
        mode = self.random.choice(["constant", "edge", "reflect"])
        pads = [0, 0, self.random.randint(1, 3), 0, 0, self.random.randrange(2)]
        fill = [np.float32(self.random.randrange(2))] * (mode == "constant")
        return self.node(f'Pad <mode = "{mode}">', x, pads, *fill)

    def crop(self, x):
        start, end = self.random.randrange(2), -self.random.randint(1, 2)
        return self.node("Slice", x, [start], [end], [2])

    def running_sum(self, x):
        return self.node("Sin", self.node("CumSum", self.node("Mul", x, np.float32(0.1)), 2))

    def random_layers(self, x):
        kinds = [self.conv, self.conv, self.transposed, self.pool, self.skip]
        kinds += [self.pad, self.crop, self.running_sum, self.cell]
        for layer in self.random.sample([self.cell, *self.random.choices(kinds, k=3)], 4):
            x = layer(x)
        return x

    def file(self, path, y, shape=(1, WIDTH, "T"), rank=3):
        ports = f"(float[{', '.join(map(str, shape))}] x) => (float[{', '.join('?' * rank)}] y)"
        body = "\n".join([*self.lines, f"y = Identity({y})"])
        return onnx_file(path, f"{ports} {{ {body} }}", **self.weights)


def streamed(session, conversion, x, frames, axis=2):
    """The first output of each call. Whatever follows it is state, which starts as zeros."""
    state = [
        np.full(each.shape, each.zero_point or 0, each.dtype) for each in conversion.inputs[1:]
    ]
    results = []
    for chunk in np.split(x, x.shape[axis] // frames, axis):
        y, *state = session(np.ascontiguousarray(chunk), *state)
        results.append(y)
    return results


def assert_streams(source, target, frames, x, session=runtime, axis=2, **options):
    result = lstmconv.convert(source, target, stream=frames, **{"verify": False} | options)
    joined = np.concatenate(streamed(session(target), result, x, frames, axis), axis)
    silent, found = np.split(joined, [result.delay], axis)
    (expected,) = OnnxRuntime(source)(x)
    assert found.shape[axis] > expected.shape[axis] / 2 and not silent.any()
    assert_same([found], [expected.take(range(found.shape[axis]), axis)], 1e-4)
    return result
