"""The source of a C library that stands in for Android's, and saves the models it is given."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from lstmconv.formats.nnapi.c_writer import c_source
from lstmconv.formats.nnapi.codes import MAX_INLINE_BYTES, OPERATION_CODES, OperandType
from lstmconv.formats.nnapi.signatures import PER_CHANNEL, SIGNATURES, Slot


def _numbered(prefix: str, names: str, first: int = 0) -> dict[str, int]:
    return {prefix + name: code for code, name in enumerate(names.split(), first)}


_RESULTS = """
    NO_ERROR OUT_OF_MEMORY INCOMPLETE UNEXPECTED_NULL BAD_DATA OP_FAILED BAD_STATE UNMAPPABLE
    OUTPUT_INSUFFICIENT_SIZE UNAVAILABLE_DEVICE MISSED_DEADLINE_TRANSIENT MISSED_DEADLINE_PERSISTENT
    RESOURCE_EXHAUSTED_TRANSIENT RESOURCE_EXHAUSTED_PERSISTENT DEAD_OBJECT
"""
_DURATIONS = """
    DURATION_ON_HARDWARE DURATION_IN_DRIVER FENCED_DURATION_ON_HARDWARE FENCED_DURATION_IN_DRIVER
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
    "DurationCode": _numbered("", _DURATIONS),
    "SizeLimit": {
        "MAX_SIZE_OF_IMMEDIATELY_COPIED_VALUES": MAX_INLINE_BYTES,
        "BYTE_SIZE_OF_CACHE_TOKEN": 32,
    },
}
_SOURCES = (
    "checks.c",
    "device_calls.c",
    "memory_calls.c",
    "model_calls.c",
    "run_calls.c",
    "save.c",
)
_FILES = ("Makefile", "android/NeuralNetworks.h", "recorder.h", *_SOURCES)


def recorder_sources() -> dict[str, str]:
    """Return the text of each file, by its path."""
    slots = {
        slot.kind: slot
        for signature in SIGNATURES.values()
        for overload in signature.overloads
        for slot in overload.inputs + overload.outputs
    }
    tables = {
        "sources": " ".join(_SOURCES),
        "kinds": ", ".join(f"KIND_{kind}" for kind in slots),
        "type_count": len(OperandType),
        "allowed_types": "\n".join(map(_allowed_types, slots.values())),
        "overloads": "\n".join(_overloads()),
        "enums": "\n\n".join(_enum(name, members) for name, members in _ENUMS.items()),
        "types": "\n".join(map(_type_info, OperandType)),
        "operations": "\n".join(f'    "{name}",' for name in OPERATION_CODES),
    }
    return {path: c_source(path.rpartition("/")[2], **tables) for path in _FILES}


def _enum(name: str, members: Mapping[str, int]) -> str:
    lines = "".join(f"    ANEURALNETWORKS_{member} = {code},\n" for member, code in members.items())
    return f"typedef enum {{\n{lines}}} {name};"


def _type_info(type_: OperandType) -> str:
    flags = type_.is_tensor, type_.is_quantized and type_ is not PER_CHANNEL
    bounds = np.iinfo(type_.dtype) if "ASYMM" in type_.name else None
    members = (
        *(f'"{type_}"', f"'{type_.dtype.kind}'", type_.dtype.itemsize),
        *(str(flag).lower() for flag in flags),
        *((bounds.min, bounds.max) if bounds else (0, 0)),
    )
    return f"    {{{', '.join(map(str, members))}}},"


def _mask(types: Iterable[OperandType]) -> str:
    return hex(sum(1 << each.code for each in types))


def _allowed_types(slot: Slot) -> str:
    masks = ", ".join(_mask(slot.types(data)) for data in OperandType)
    return f"    [KIND_{slot.kind}] = {{{masks}}},"


def _overloads() -> Iterator[str]:
    """Write the signatures that lstmconv validates by as C, so that the two cannot disagree."""
    for name, signature in SIGNATURES.items():
        for overload in signature.overloads:
            yield f"    {{ANEURALNETWORKS_{name}, {_mask(signature.types)}, {signature.rank or 0},"
            for side, end in ((overload.inputs, ","), (overload.outputs, "},")):
                slots = (f'{{"{s.name}", KIND_{s.kind}, {int(s.repeats)}}}' for s in side)
                yield f"        {{SLOTS({', '.join(slots)})}}{end}"
