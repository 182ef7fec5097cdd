"""The IR's ops, a module for each family: attributes, type rule and NumPy meaning together."""

from lstmconv.ops.activation import IDENTITY, RELU, RELU1, RELU6, SIGMOID, TANH, Activation
from lstmconv.ops.composite import Composite
from lstmconv.ops.control import If, Loop, branch, loop, new_counter
from lstmconv.ops.dynamic import NonZero, arange, as_sizes, compress, nonzero, reshape_to
from lstmconv.ops.elementwise import (
    Binary,
    Cast,
    Clip,
    Elementwise,
    Unary,
    Where,
    absolute,
    add,
    cast,
    div,
    equal,
    exp,
    expm1,
    floor_divide,
    less,
    less_equal,
    log,
    log1p,
    logical_and,
    logical_not,
    logical_or,
    maximum,
    minimum,
    mod,
    mul,
    neg,
    not_equal,
    prelu,
    relu,
    relu1,
    relu6,
    rsqrt,
    sigmoid,
    sqrt,
    sub,
    tanh,
    where,
)
from lstmconv.ops.indexing import (
    Gather,
    Iota,
    Scatter,
    ScatterReduce,
    TopK,
    along_axis,
    coordinates_of,
    from_start,
    gather_at,
    gather_elements,
    gather_nd,
    positions,
    reverse_sequence,
    scatter_at,
)
from lstmconv.ops.layout import (
    Broadcast,
    Concat,
    Movement,
    Pad,
    Reshape,
    Tile,
    Transpose,
    axis_of,
    broadcast,
    concat,
    depth_to_space,
    is_zero,
    move_axis,
    pad_axis,
    reshape,
    space_to_depth,
    squeeze,
    stack,
    transpose,
    uniform_value,
    unsqueeze,
    with_rank,
    zero_of,
    zeros,
)
from lstmconv.ops.linear import Dense, MatMul, Weighted, dense, matmul
from lstmconv.ops.opaque import Opaque, unread
from lstmconv.ops.quantization import (
    Dequantize,
    Quantize,
    alike,
    dequantize,
    expanded,
    is_constant,
    known_data,
    real_data,
    stored_like,
)
from lstmconv.ops.recurrent import Bidirectional, Gru, Lstm, Operands, Recurrent, Rnn, operands_of
from lstmconv.ops.reduction import (
    ArgReduce,
    CumSum,
    LayerNorm,
    Reduce,
    Softmax,
    cumsum,
    local_response_norm,
    reduce,
)
from lstmconv.ops.sampling import GridSample, Resize
from lstmconv.ops.slicing import (
    Slice,
    dilate,
    narrow,
    pick,
    python_slice,
    reverse,
    split,
    window_of,
)
from lstmconv.ops.spectral import Frames, OverlapAdd, dft
from lstmconv.ops.window import Conv, ConvTranspose, Pool, Window
