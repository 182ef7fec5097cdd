"""Ops that treat each element alone. They become formulas, which fuse into their readers' loops."""

import math

import numpy as np

from lstmconv import ops
from lstmconv.formats.c.lowering import primitives
from lstmconv.formats.c.tensors import Tensor, literal
from lstmconv.formats.c.writer import Writer, writes
from lstmconv.formats.c_text import c_type
from lstmconv.ir import BOOL, F32, I32, I64, DType, Node
from lstmconv.ops.elementwise import COMPARISONS, TRIGONOMETRY

_LIBRARY = ("ceil", "cos", "erf", "exp", "floor", "log", "sin", "sqrt", "tanh", *TRIGONOMETRY)
_EXACT = {
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "not": "!{0}",
    "and": "{0} && {1}",
    "or": "{0} || {1}",
}
# In these templates, $ is the suffix that the C library and literals have for the type.
FLOATS = {
    **{name: f"{name}$({{0}})" for name in _LIBRARY},
    "abs": "fabs$({0})",
    "neg": "-{0}",
    "round": "rint$({0})",
    "rsqrt": "1 / sqrt$({0})",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
    "sigmoid": "1 / (1 + exp$(-{0}))",
    "elu": "{0} > 0 ? {0} : expm1$({0})",
    "softplus": "({0} > 0 ? {0} : 0) + log1p$(exp$(-fabs$({0})))",
    "gelu": "{0} / 2 * erfc$({0} * -0.70710678118654752$)",
    "hard_swish": "{0} * ({0} < -3 ? 0 : {0} > 3 ? 1 : {0} / 6 + 0.5$)",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "pow": "pow$({0}, {1})",
    "atan2": "atan2$({0}, {1})",
    "maximum": "{0} > {1} || isnan({0}) ? {0} : {1}",
    "minimum": "{0} < {1} || isnan({0}) ? {0} : {1}",
    "prelu": "{0} < 0 ? {0} * {1} : {0}",
}
_FLOAT32 = {"sigmoid": "sigmoid_of({0})", "tanh": "tanh_of({0})"}
# In these, $ is the type. They compute without a sign, as a signed overflow is undefined in C.
INTEGERS = {
    "add": "($)((u$){0} + (u$){1})",
    "sub": "($)((u$){0} - (u$){1})",
    "mul": "($)((u$){0} * (u$){1})",
    "neg": "($)(0 - (u$){0})",
    "div": "($)divide({0}, {1})",
    "floor_div": "($)floor_divide({0}, {1})",
    "mod": "($)modulo({0}, {1})",
    "maximum": "{0} > {1} ? {0} : {1}",
    "minimum": "{0} < {1} ? {0} : {1}",
}
_SATURATING = {(-128, 127): 8, (-32768, 32767): 16}


def template_of(kind: str, dtype: DType) -> str:
    if kind in _EXACT:
        return _EXACT[kind]
    if dtype.kind != "f":
        return INTEGERS[kind].replace("$", c_type(dtype))
    return (FLOATS | _FLOAT32 if dtype == F32 else FLOATS)[kind].replace("$", "f" * (dtype == F32))


@writes(ops.Unary, ops.Binary)
def write_function(node: Node[ops.Unary | ops.Binary], w: Writer, *operands: Tensor) -> Tensor:
    kind, dtype = node.op.kind, node.input.dtype
    compares = dtype.kind != "f" and kind in (*COMPARISONS, "maximum", "minimum")
    return w.formula(node.output, template_of(kind, dtype), *operands, compares_integers=compares)


@writes(ops.Clip)
def write_clip(node: Node[ops.Clip], w: Writer, x: Tensor) -> Tensor:
    """A NaN fails both tests, and so it stays."""
    ends = (-math.inf, math.inf) if x.dtype.kind == "f" else _limits(x.dtype)
    low, high = node.op.low, node.op.high
    tests = [("<", min(low, high))] * (low > ends[0]) + [(">", high)] * (high < ends[1])
    bounds = ((sign, literal(bound, x.dtype).template) for sign, bound in tests)
    template = "".join(f"{{0}} {sign} {bound} ? {bound} : " for sign, bound in bounds) + "{0}"
    return w.formula(node.output, template, x)


@writes(ops.Where)
def write_choice(node: Node[ops.Where], w: Writer, *operands: Tensor) -> Tensor:
    return w.formula(node.output, "{0} ? {1} : {2}", *operands)


@writes(ops.Cast)
def write_cast(node: Node[ops.Cast], w: Writer, x: Tensor) -> Tensor:
    dtype = node.op.dtype
    if dtype == x.dtype:
        return x
    if dtype == BOOL:
        return w.formula(node.output, "{0} != 0", x, operations=0)
    if x.dtype.kind != "f" or dtype.kind == "f":
        return w.formula(node.output, f"({c_type(dtype)}){{0}}", x, operations=0)
    # C leaves the result undefined for a float that the type cannot hold.
    bits = 64 if dtype == I64 else 32
    test = f"{{0}} >= -0x1p{bits - 1}f && {{0}} < 0x1p{bits - 1}f"
    template = f"({c_type(dtype)})({test} ? (int{bits}_t){{0}} : INT{bits}_MIN)"
    return w.formula(node.output, template, x)


@writes(ops.Quantize)
def write_quantize(node: Node[ops.Quantize], w: Writer, x: Tensor) -> Tensor:
    (low, high), dtype = _limits(node.op.dtype), node.op.dtype
    scales, zeros = node.op.quantization.arrays(len(x.shape))
    ends = (w.constant((end - zeros).astype(I32)) for end in (low, high))
    steps = "quantize({0} / {1}, {2}, {3})" + " + {4}" * bool(zeros.any())
    operands = x, w.constant(scales), *ends, w.constant(zeros.astype(I32))
    return w.formula(node.output, f"({c_type(dtype)})({steps})", *operands)


@writes(ops.Dequantize)
def write_dequantize(node: Node[ops.Dequantize], w: Writer, x: Tensor) -> Tensor:
    assert node.input.type.quantization
    scales, zeros = node.input.type.quantization.arrays(len(x.shape))
    template = "((float){0} - {2}) * {1}" if zeros.any() else "(float){0} * {1}"
    return w.formula(node.output, template, x, w.constant(scales), w.constant(zeros.astype(F32)))


@writes(primitives.Rescale)
def write_rescale(node: Node[primitives.Rescale], w: Writer, *operands: Tensor) -> Tensor:
    op, template = node.op, rescale_template(node.op)
    is_light = len(operands) == 1 and not (op.shift or op.limits)
    if is_light and (op.multipliers, op.offset, op.dtype) == ((1,), 0, operands[0].dtype):
        return operands[0]
    return w.formula(node.output, template, *operands, operations=int(not is_light))


def rescale_template(op: primitives.Rescale) -> str:
    sum_type, result_type = (I64 if n >= 2**31 else I32 for n in (op.reach, op.reach >> op.shift))
    widening = "(int64_t)" * (sum_type == I64)
    terms = [f"{widening}{{{k}}}" + f" * {m}" * (m != 1) for k, m in enumerate(op.multipliers)]
    text = " + ".join(terms + [str(op.offset)] * bool(op.offset)).replace("+ -", "- ")
    if op.shift:
        text = f"{'shift64' if sum_type == I64 else 'shift'}({text}, {op.shift})"
    if not op.limits:
        return _cast(text if op.shift else f"({text})", op.dtype) if op.dtype != sum_type else text
    text, (low, high) = text if sum_type == result_type else _cast(text, result_type), op.limits
    if result_type == I32 and op.limits in _SATURATING:
        text = f"saturate({text}, {_SATURATING[op.limits]})"
    else:
        text = f"{'clamp64' if result_type == I64 else 'clamp'}({text}, {low}, {high})"
    return text if op.dtype == result_type else _cast(text, op.dtype)


def _cast(operand: str, dtype: DType) -> str:
    return f"({c_type(dtype)}){operand}"


@writes(primitives.Product)
def write_product(node: Node[primitives.Product], w: Writer, *operands: Tensor) -> Tensor:
    return w.formula(node.output, "(int64_t)" * (node.op.dtype == I64) + "{0} * {1}", *operands)


@writes(primitives.Function)
def write_kernel_call(node: Node[primitives.Function], w: Writer, x: Tensor) -> Tensor:
    return w.formula(node.output, f"{node.op.name}({{0}})", x)


@writes(primitives.Interpolate)
def write_interpolation(node: Node[primitives.Interpolate], w: Writer, x: Tensor) -> Tensor:
    table = w.table(np.array(node.op.table, np.int16), "table", node.op.kind)
    return w.formula(node.output, "interpolate({1}, {0})", x, table.buffer)


@writes(primitives.Lookup)
def write_lookup(node: Node[primitives.Lookup], w: Writer, x: Tensor) -> Tensor:
    table = w.table(np.array(node.op.table, node.op.dtype), "table")
    return w.formula(node.output, "{1}[(uint8_t){0}]", x, table.buffer)


def _limits(dtype: DType) -> tuple[int, int]:
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
