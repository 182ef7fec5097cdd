"""The examples that a target is known to refuse, and why. Every other one must be written."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from lstmconv.passes.kernels import ANY


@dataclass(frozen=True)
class Gap:
    """`ops` and `but` are patterns for the examples' names, with commas between them."""

    reason: str
    types: str = ANY
    ops: str = "*"
    but: str = ""
    least_rank: int = 0

    def covers(self, op, type_, rank):
        is_named = matches(op, self.ops) and not matches(op, self.but)
        return is_named and type_ in self.types.split() and rank >= self.least_rank


def matches(op, patterns):
    return any(fnmatchcase(op, pattern) for pattern in patterns.split(", "))


# These give no tensor of the type that they read, or hand it on with no kernel of that type.
ONLY_READ = "ArgReduce *, Cast *, Dequantize, Quantized *, Iota, If, Reshape"
MOVE = (
    "Broadcast, Concat*, Gather*, Loop, Pad edge, Pad reflect, Pad symmetric, Pad wrap, Pick, "
    "Scatter, Scatter repeated, Slice*, Split *, Stack, Tile, Transpose"
)
# Their shapes are the same at any rank.
OF_ONE_RANK = "* off center, Conv*, GridSample, If, Pool *, Reduce three axes, Resize, Scatter*"
# NNAPI's operations for these take any rank.
OF_ANY_RANK = (
    "ArgReduce *, Binary equal, Binary less*, Binary maximum, Binary minimum, Binary not_equal, "
    "Broadcast, Cast *, Gather*, Slice, Softmax log, Split split, Stack, Tile, TopK, Unary abs, "
    "Unary elu, Unary exp, Unary hard_swish, Unary log, Unary neg, Unary rsqrt, Unary sin, "
    "Unary sign, Unary sqrt, Where"
)

RANK_4 = "its operations end at rank 4, and none lowers a higher one"
FIXED_SIZES = Gap("the size of the result depends on the data", ops="Iota, NonZero")
PLAIN_QUANTIZE = Gap("no operator quantizes to 32 or 64 bits", "i32 i64", "Quantize")

REFUSED = {
    "onnx": [
        PLAIN_QUANTIZE,
        Gap("only a bias is quantized so widely", "qi32 qi64", but=f"{ONLY_READ}, {MOVE}"),
        Gap(
            "it is decomposed only where Div or Mod has the type",
            "i8 u8 i16 u16",
            "Binary floor_div",
        ),
        Gap("quantized values are not sorted", "qi8 qu8 qi16 qu16", "TopK*"),
    ],
    "litert": [
        PLAIN_QUANTIZE,
        Gap("only a bias is quantized so widely", "qi32 qi64", but=ONLY_READ),
        Gap("nothing quantizes to uint16", "qu16", but=ONLY_READ),
        Gap("nothing quantizes to uint16", "u16", "Quantize"),
        Gap("there is no float64 arithmetic", ops="Cast f64"),
        Gap("quantized values are sorted only in 8 bits", "qi16", "TopK*"),
    ],
    "micro": [
        FIXED_SIZES,
        PLAIN_QUANTIZE,
        Gap("only a bias is quantized so widely", "qi32", but=ONLY_READ),
        Gap("no kernel computes in uint8", "u8", but="Cast u8, If, Reshape"),
        Gap("no kernel computes in uint8", "qu8", but=ONLY_READ),
        Gap("CAST takes no unsigned type", "qu8", "Cast *"),
        Gap("CAST gives no unsigned type", ops="Cast u16"),
        Gap("CAST gives no unsigned type", "f32 bool i8 i16 i32 qi8 qi16 qi32", "Cast u8"),
        Gap("QUANTIZE gives uint8 only from int8", "qu8 qi16 qi32", "Quantized qu8"),
        Gap("stored numbers are not compared with 0", "qi8 qi16 qi32", "Cast bool"),
        Gap("there is no float64 arithmetic", ops="Cast f64"),
        Gap("quantized values are not sorted", "qi8 qi16", "TopK*"),
    ],
    "nnapi": [
        FIXED_SIZES,
        PLAIN_QUANTIZE,
        Gap("only a bias is quantized so widely", "qi32", but=ONLY_READ),
        Gap("no operation computes in 16-bit integers", "i16 u16 qi16"),
        Gap("no operation computes in 16-bit integers", "qu16", but="If"),
        Gap("no operation computes in 16-bit integers", ops="Cast i16, Cast u16, Quantized qi16"),
        Gap("there is no float64 arithmetic", ops="Cast f64"),
        Gap("there is no plain int8", "i8", but="Quantize"),
        Gap("there is no plain int8", "qi8", "Cast *"),
        Gap("there is no plain int8", ops="Cast i8"),
        Gap("stored numbers are not compared with 0", "qu8 qi32", "Cast bool"),
        Gap(
            RANK_4,
            but=f"{OF_ONE_RANK}, {OF_ANY_RANK}, Binary pow, Binary prelu, Clip*",
            least_rank=5,
        ),
        Gap(RANK_4, "f32", "Clip, Clip relu1", least_rank=5),
        Gap(RANK_4, "i32", "Binary pow, Binary prelu, Cast u8, Unary sign", least_rank=5),
        Gap(RANK_4, "f32", "Cast i64", least_rank=5),
        Gap(RANK_4, ops="Stack", least_rank=6),
    ],
}


def known(gaps, target, op, type_, rank):
    return next((gap for gap in gaps.get(target, ()) if gap.covers(op, type_, rank)), None)
