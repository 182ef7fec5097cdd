"""States what firmware must know to run a file on TFLite Micro."""

import json
from collections.abc import Iterator

from lstmconv.diagnostics import Diagnostics
from lstmconv.formats.tflite.document import Document
from lstmconv.runtimes.micro_arena import CORTEX_M, HELIUM, HOST, Arena

_SPELLINGS = {
    "BATCH_MATMUL": "BatchMatMul", "CUMSUM": "CumSum", "PADV2": "PadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
}  # fmt: skip
_TEXT = """\
#ifdef __cplusplus

// The arena needs this many bytes, aligned to 16, with the reference kernels or CMSIS-NN's.
#if defined(__ARM_FEATURE_MVE)
constexpr unsigned int {name}_arena_size = {helium};
#elif defined(__SIZEOF_POINTER__) && __SIZEOF_POINTER__ == 4
constexpr unsigned int {name}_arena_size = {cortex_m};
#else
constexpr unsigned int {name}_arena_size = {largest};
#endif

// MicroResourceVariables::Create takes this number. With 0, the interpreter needs none.
constexpr int {name}_variable_count = {variables};

// A stored number means scale * (stored - zero_point). The order is the interpreter's.
{ports}

// This fills a MicroMutableOpResolver<{name}_operator_count>, and says whether it could.
constexpr unsigned int {name}_operator_count = {count};
template <typename Resolver>
bool {name}_add_operators(Resolver& resolver) {{
{additions}
  return true;
}}

#endif  // __cplusplus

"""


def declarations(name: str, document: Document, data: bytes) -> str:
    arena = Arena(data)
    used = sorted({op.name for graph in document.subgraphs for op in graph.operators})
    return _TEXT.format(
        name=name,
        helium=arena.size(HELIUM),
        cortex_m=arena.size(CORTEX_M),
        largest=arena.size(HOST, CORTEX_M),
        variables=len(arena.variables),
        ports="\n".join(_ports(name, document)),
        count=max(len(used), 1),
        additions="\n".join(map(_addition, used)),
    )


def note_arena(data: bytes, diagnostics: Diagnostics) -> None:
    """Verification gives a larger size, which also fits the pointers of a 64-bit computer."""
    size = Arena(data).size(CORTEX_M)
    diagnostics.note("arena", f"on a Cortex-M4 or M7, an arena of {size:,} bytes is enough")


def _addition(operator: str) -> str:
    if operator.startswith("CUSTOM"):
        return f"  // Add {json.dumps(operator)} yourself, and its own memory to the arena."
    spelled = _SPELLINGS.get(operator, operator.title().replace("_", ""))
    return f"  if (resolver.Add{spelled}() != 0) return false;"


def _ports(name: str, document: Document) -> Iterator[str]:
    graph = document.subgraphs[0]
    for side, indices in (("input", graph.inputs), ("output", graph.outputs)):
        for k, tensor in enumerate(graph.tensors[index] for index in indices):
            q = tensor.quantization
            yield f"// {json.dumps(tensor.name)} is {tensor.type.lower()}{list(tensor.shape)}."
            if q is None or q.axis is None:
                scale, zero_point = (float(q.scale), q.zero_point) if q else (1.0, 0)
                yield f"constexpr float {name}_{side}{k}_scale = {scale:#.9g}f;"
                yield f"constexpr int {name}_{side}{k}_zero_point = {zero_point};"
