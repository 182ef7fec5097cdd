"""The source of a C library that stands in for Android's, and saves the models it is given."""

from collections.abc import Mapping

from lstmconv.formats.nnapi.c_writer import c_source
from lstmconv.formats.nnapi.codes import MAX_INLINE_BYTES, OPERATION_CODES, OperandType


def _numbered(prefix: str, names: str, first: int = 0) -> dict[str, int]:
    return {prefix + name: code for code, name in enumerate(names.split(), first)}


_RESULTS = """
    NO_ERROR OUT_OF_MEMORY INCOMPLETE UNEXPECTED_NULL BAD_DATA OP_FAILED BAD_STATE UNMAPPABLE
    OUTPUT_INSUFFICIENT_SIZE UNAVAILABLE_DEVICE
"""
_ENUMS = {
    "OperandCode": {each.c_name: each.code for each in OperandType},
    "OperationCode": OPERATION_CODES,
    "FuseCode": _numbered("FUSED_", "NONE RELU RELU1 RELU6"),
    "PaddingCode": _numbered("PADDING_", "SAME VALID", 1),
    "PreferenceCode": _numbered("PREFER_", "LOW_POWER FAST_SINGLE_ANSWER SUSTAINED_SPEED"),
    "PriorityCode": {"PRIORITY_LOW": 90, "PRIORITY_MEDIUM": 100, "PRIORITY_HIGH": 110},
    "DeviceTypeCode": _numbered("DEVICE_", "UNKNOWN OTHER CPU GPU ACCELERATOR"),
    "FeatureLevelCode": _numbered("FEATURE_LEVEL_", "1 2 3 4 5", 27)
    | _numbered("FEATURE_LEVEL_", "6 7 8", 1_000_006),
    "ResultCode": _numbered("", _RESULTS),
    "SizeLimit": {"MAX_SIZE_OF_IMMEDIATELY_COPIED_VALUES": MAX_INLINE_BYTES},
}
_FILES = (
    "Makefile",
    "android/NeuralNetworks.h",
    "recorder.h",
    "model_calls.c",
    "run_calls.c",
    "save.c",
)


def recorder_sources() -> dict[str, str]:
    """The text of each file, by its path."""
    tables = {
        "enums": "\n\n".join(_enum(name, members) for name, members in _ENUMS.items()),
        "types": "\n".join(map(_type_info, OperandType)),
        "operations": "\n".join(f'    "{name}",' for name in OPERATION_CODES),
    }
    return {path: c_source(path.rpartition("/")[2], **tables) for path in _FILES}


def _enum(name: str, members: Mapping[str, int]) -> str:
    lines = "".join(f"    ANEURALNETWORKS_{member} = {code},\n" for member, code in members.items())
    return f"typedef enum {{\n{lines}}} {name};"


def _type_info(type_: OperandType) -> str:
    kind, size, is_tensor = type_.dtype.kind, type_.dtype.itemsize, str(type_.is_tensor).lower()
    return f"    {{\"{type_}\", '{kind}', {size}, {is_tensor}}},"
