"""The intermediate representation. It knows NumPy and nothing of any file format."""

from lstmconv.ir.axes import AxisChange, AxisMap
from lstmconv.ir.dims import Bindings, DataSymbol, Dim, Expr, LoopCounter, Shape, Symbol
from lstmconv.ir.graph import (
    AsSize,
    EnsureSize,
    Environment,
    Graph,
    Inputs,
    Node,
    Op,
    Origin,
    Sizes,
    Value,
    Variant,
    constant,
    fresh_size,
    sizes,
)
from lstmconv.ir.model import Axes, Interface, Model, Port, State, StatePair
from lstmconv.ir.pool import ArrayPool
from lstmconv.ir.printer import format_graph
from lstmconv.ir.rewrite import (
    Replacement,
    Rule,
    Uses,
    redefined,
    redirect,
    replay,
    rewrite,
    rule,
    transform,
)
from lstmconv.ir.tables import OpKey, OpTable, Table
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
