"""A seed gives a network that can be built at any size, written in the ways that exporters have."""

import random

import numpy as np

from tests.passes.stream.stacks import WIDTH, Stack
from tests.support import normal, onnx_file

END = 2**63 - 1


class ImpossibleError(Exception):
    """The network does not work at this size."""


class Network(Stack):
    """Tensors are [batch, time, channels]. No random choice depends on the sizes."""

    def __init__(self, seed, batch, steps, streams=False):
        super().__init__(seed)
        self.batch, self.steps, self.shape = batch, steps, (batch, steps, WIDTH)
        self.styles = self.random.choice([["baked"], ["-1"], ["shape"], ["baked", "-1", "shape"]])
        self.is_masked, self.rank, self.names = False, 3, []
        self.has_empty_layer = self.has_idle_slice = False
        layers = [self.conv, self.conv, self.transposed, self.pool, self.residual, self.crop]
        layers += [self.pad, self.unet, self.repeat, self.stack_frames, self.dense, self.lstm]
        heads = [None, None, None, self.last_step, self.last_step, self.last_steps]
        if not streams:
            layers += [self.attention, self.length_mask, self.context, self.positions, self.flip]
            heads += [self.mean, self.mean, self.first_steps]
        chosen = [self.lstm, *self.random.choices(layers, k=self.random.randint(1, 3))]
        self.random.shuffle(chosen)
        head = self.random.choice(heads)
        self.y, self.has_head = "x", bool(head)
        for layer in filter(None, [*chosen, head]):
            self.names.append(layer.__name__)
            self.y = layer(self.y)

    def save(self, path):
        mask = f", int64[{self.batch}] n" * self.is_masked
        ports = f"(float{list(self.shape)} x{mask}) => (float[{', '.join('?' * self.rank)}] y)"
        body = "\n".join([*self.lines, f"y = Identity({self.y})"])
        return onnx_file(path, f"{ports} {{ {body} }}", **self.weights)

    def inputs(self, steps=None):
        batch, steps = self.batch, self.shape[1] if steps is None else steps
        lengths = [np.maximum(steps - np.arange(batch), 1)] * self.is_masked
        return [normal(batch, steps, WIDTH), *lengths]

    # The ways to write a size

    def style(self):
        return self.random.choice(self.styles)

    def size(self, x, axis=1):
        """This is a vector of one element: the size of an axis."""
        if self.style() == "shape":
            return self.node("Gather", self.node("Shape", x), [axis])
        return self.constant([(self.batch, self.steps)[axis]])

    def reshape(self, x, like, *shape, steps=None):
        """The shape has "b" for the batch, and "t" for the steps of `like`, or for `steps`."""
        style, free = self.style(), self.random.choice("bt")
        sizes = {"b": self.batch, "t": self.steps if steps is None else steps}
        if style != "shape":
            numbers = [-1 if (style, n) == ("-1", free) else sizes.get(n, n) for n in shape]
            return self.node("Reshape", x, numbers)
        sizes = {k: self.node("Gather", self.node("Shape", like), [a]) for a, k in enumerate("bt")}
        sizes |= {} if steps is None else {"t": [-1]}
        parts = [sizes.get(n, [n]) for n in shape]
        return self.node("Reshape", x, self.node("Concat <axis = 0>", *parts))

    def cut(self, x, start, stop):
        """A bound from the end is mostly kept so, but may be computed or be a number."""
        style, is_kept = self.style(), self.random.random() < 0.7
        bounds = [[start], [stop]]
        for k, bound in enumerate((start, stop)):
            if bound < 0 and not is_kept and (style == "shape" or self.steps + bound > 0):
                self.need(self.steps + bound >= 0)
                own = self.node("Gather", self.node("Shape", x), [1])
                bounds[k] = (
                    self.node("Add", own, [bound]) if style == "shape" else [self.steps + bound]
                )
        steps, self.steps = self.steps, len(range(self.steps)[start:stop])
        self.has_idle_slice |= steps == self.steps
        self.need(self.steps)
        return self.node("Slice", x, *bounds, [1])

    def count(self, x):
        return self.node("Range", 0, self.node("Squeeze", self.size(x), [0]), 1)

    def need(self, condition):
        if not condition:
            raise ImpossibleError

    def swap(self, x):
        return self.node("Transpose <perm = [0, 2, 1]>", x)

    # Layers

    def lstm(self, x):
        kind, gates = self.random.choice([("LSTM", 4), ("LSTM", 4), ("GRU", 3)])
        weights = [self.weight(1, gates * WIDTH, WIDTH) for _ in range(2)]
        start = []
        self.has_empty_layer |= not self.steps
        if self.random.random() < 0.5:
            shape = self.node("Concat <axis = 0>", [1], self.size(x, 0), [WIDTH])
            start = ['""', '""', self.node("Expand", normal(1, 1, WIDTH), shape)]
        steps = self.node("Transpose <perm = [1, 0, 2]>", x)
        y = self.node(f"{kind} <hidden_size = {WIDTH}>", steps, *weights, *start)
        if self.random.random() < 0.5:
            y = self.node("Squeeze", y, [1])
        else:
            y = self.reshape(self.node("Transpose <perm = [0, 2, 1, 3]>", y), x, "t", "b", WIDTH)
        return self.node("Transpose <perm = [1, 0, 2]>", y)

    def weight(self, *shape):
        return normal(*shape, seed=self.random.randrange(99), scale=0.5)

    def sliding(self, op, x, kernel, stride, before, after, *weights):
        self.need(self.steps + before + after >= kernel)
        self.steps = (self.steps + before + after - kernel) // stride + 1
        self.stride *= stride
        window = f"kernel_shape = [{kernel}], strides = [{stride}], pads = [{before}, {after}]"
        return self.swap(self.node(f"{op} <{window}>", self.swap(x), *weights))

    def conv(self, x):
        kernel, stride = self.random.randint(1, 4), self.random.choice([1, 1, 2, 3])
        total = max((-(-self.steps // stride) - 1) * stride + kernel - self.steps, 0)
        pads = [(0, 0), (kernel - 1, 0), (kernel // 2,) * 2]
        pads += [(total // 2, total - total // 2)] * (stride == 1)
        weights = self.weight(WIDTH, WIDTH, kernel)
        return self.sliding("Conv", x, kernel, stride, *self.random.choice(pads), weights)

    def pool(self, x):
        kind, kernel = self.random.choice(["Max", "Average"]), self.random.choice([2, 2, 3, 6])
        return self.sliding(f"{kind}Pool", x, kernel, kernel, 0, 0)

    def transposed(self, x, stride=None):
        stride = stride or self.random.randint(1, 3)
        kernel = stride + self.random.randrange(3)
        self.steps = (self.steps - 1) * stride + kernel
        weights = self.weight(WIDTH, WIDTH, kernel)
        return self.swap(self.node(f"ConvTranspose <strides = [{stride}]>", self.swap(x), weights))

    def residual(self, x):
        y = self.sliding("Conv", x, 3, 1, 2, 2, self.weight(WIDTH, WIDTH, 3))
        return self.node("Add", x, self.node("Tanh", self.cut(y, 0, -2)))

    def crop(self, x):
        return self.cut(x, *self.random.choice([(1, END), (2, END), (0, -1), (1, -1), (0, 20)]))

    def pad(self, x):
        before, after = self.random.randint(1, 3), self.random.randrange(2)
        self.steps += before + after
        return self.node("Pad", x, [0, before, 0, 0, after, 0])

    def unet(self, x, depth=2):
        steps, size, stride = self.steps, self.size(x), self.random.choice([2, 2, 3])
        y = self.sliding("Conv", x, 3, stride, 2, 0, self.weight(WIDTH, WIDTH, 3))
        y = self.unet(y, depth - 1) if depth > 1 and self.random.random() < 0.4 else y
        y = self.node("Slice", self.transposed(y, stride), [0], size, [1])
        self.steps = steps
        if self.random.random() < 0.5:
            return self.node("Mul", self.node("Sigmoid", y), x)
        return self.node("MatMul", self.node("Concat <axis = 2>", x, y), self.weight(6, WIDTH))

    def repeat(self, x):
        self.steps *= 2
        if self.random.random() < 0.5:
            resize = (
                'Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">'
            )
            return self.swap(self.node(resize, self.swap(x), '""', np.float32([1, 1, 2])))
        y = self.node("Tile", self.node("Unsqueeze", x, [2]), [1, 1, 2, 1])
        return self.reshape(y, x, "b", "t", WIDTH, steps=self.steps)

    def stack_frames(self, x):
        self.need(self.steps % 2 == 0)
        self.steps, self.stride = self.steps // 2, self.stride * 2
        y = self.reshape(x, x, "b", "t", 2 * WIDTH, steps=self.steps)
        return self.node("MatMul", y, self.weight(2 * WIDTH, WIDTH))

    def dense(self, x):
        rows = self.node(
            "Reshape", x, [self.batch * self.steps if self.style() == "baked" else -1, WIDTH]
        )
        y = self.node("Tanh", self.node("Gemm", rows, self.weight(WIDTH, WIDTH)))
        return self.reshape(y, x, "b", "t", WIDTH)

    def attention(self, x):
        scores = self.node("Mul", self.node("MatMul", x, self.swap(x)), np.float32(0.3))
        at = self.count(x)
        is_seen = self.node("LessOrEqual", at, self.node("Unsqueeze", at, [1]))
        if self.random.random() < 0.5:
            scores = self.node("Where", is_seen, scores, np.float32(-1e9))
        else:
            scores = self.node("Add", scores, self.node("Where", is_seen, *np.float32([0, -1e9])))
        return self.node("MatMul", self.node("Softmax", scores), x)

    def length_mask(self, x):
        self.is_masked = True
        is_real = self.node("Less", self.count(x), self.node("Unsqueeze", "n", [1]))
        mask = self.node("Cast <to = 1>", self.node("Unsqueeze", is_real, [2]))
        return self.node("Mul", *self.random.sample([x, mask], 2))

    def context(self, x):
        shape = self.node("Concat <axis = 0>", [1], self.size(x), [1])
        op = self.random.choice(["Expand", "Tile"])
        both = self.node(
            "Concat <axis = 2>", x, self.node(op, self.node("ReduceMax", x, [1]), shape)
        )
        return self.node("MatMul", both, self.weight(2 * WIDTH, WIDTH))

    def positions(self, x):
        at = self.node("Cast <to = 1>", self.node("Unsqueeze", self.count(x), [1]))
        return self.node("Sin", self.node("Add", x, at))

    def flip(self, x):
        return self.node("Slice", x, [-1], [-END], [1], [-1])

    # Heads

    def last_step(self, x):
        way = self.random.randrange(3)
        if way == 0:
            return self.cut(x, -1, END)
        self.rank = 2
        is_baked = self.style() == "baked" and way == 1
        return self.node("Gather <axis = 1>", x, self.steps - 1 if is_baked else -1)

    def last_steps(self, x):
        return self.cut(x, -self.random.choice([2, 3]), END)

    def first_steps(self, x):
        return self.cut(x, 0, 2)

    def mean(self, x):
        self.rank, way = 2, self.random.randrange(4)
        if way < 2:
            return self.node(f"Reduce{['Mean', 'Sum'][way]} <keepdims = 0>", x, [1])
        count = self.node("Cast <to = 1>", self.size(x))
        count = self.node("Sqrt", count) if way == 3 else count
        return self.node("Div", self.node("ReduceSum <keepdims = 0>", x, [1]), count)


def sizes_for(seed):
    """Return the batch and the steps of a file, and those that it is given."""
    draw = random.Random(f"sizes {seed}")
    batch = draw.choice([1, 1, 2, 3])
    steps = 1 if draw.random() < 0.03 else draw.randint(6, 36)
    other = draw.choice([1, 2, draw.randint(3, 12), *(draw.randint(13, 60) for _ in range(5))])
    return (batch, steps), (draw.choice([batch, batch, 1, 2, 4]), other)
