"""The intermediate representation. It knows NumPy and nothing of any file format."""

from lstmconv.ir.dims import Bindings, Dim, Expr, Shape, Symbol
from lstmconv.ir.graph import Graph, Inputs, Node, Op, Sizes, Value, constant, sizes
from lstmconv.ir.model import Model, Port, State
from lstmconv.ir.printer import format_graph
from lstmconv.ir.rewrite import Replacement, Rule, Uses, redirect, replay, rewrite, rule, transform
from lstmconv.ir.types import (
    BOOL,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    Array,
    DType,
    Quantization,
    TensorType,
)
