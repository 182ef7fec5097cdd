"""The recorder's calls, made one by one."""

import ctypes
import json
import mmap
import re
from ctypes import byref, c_char_p, c_float, c_int32, c_size_t, c_uint32, c_uint64, c_void_p

import pytest

from lstmconv.formats.nnapi.codes import OPERATION_CODES, OperandType
from tests.formats.nnapi.graphs import kernel_case, operations, scalar, tensor
from tests.formats.nnapi.native import BAD_DATA, BAD_STATE, OP_FAILED, needs_cc

pytestmark = needs_cc
SIGNED = {"type": "QUANT8_ASYMM_SIGNED", "scale": 0.5}
CHANNELS = tensor(2, 2, type="QUANT8_SYMM_PER_CHANNEL")


class Type(ctypes.Structure):
    _fields_ = tuple(zip("abcde", [c_int32, c_uint32, ctypes.POINTER(c_uint32), c_float, c_int32]))


class Channels(ctypes.Structure):
    _fields_ = tuple(zip("abc", [c_uint32, c_uint32, ctypes.POINTER(c_float)]))


def listed(*items):
    return len(items), (c_uint32 * len(items))(*items)


def typed(operand):
    code, shape = OperandType[operand["type"]].code, listed(*operand.get("dimensions", []))
    return byref(Type(code, *shape, operand.get("scale", 0), operand.get("zeroPoint", 0)))


class Api:
    def __init__(self, recorder):
        self.library = ctypes.CDLL(recorder / "libneuralnetworks.so")

    def __call__(self, name, *arguments):
        return getattr(self.library, f"ANeuralNetworks{name}")(*arguments)

    def get(self, name, *arguments, kind=c_void_p):
        """What a call that succeeds puts in its last argument."""
        result = kind()
        assert self(name, *arguments, byref(result)) == 0
        return result

    def model(self, *operands):
        model = self.get("Model_create")
        for operand in operands:
            assert self("Model_addOperand", model, typed(operand)) == 0
        return model

    def add(self, model, name, inputs, outputs):
        code = OPERATION_CODES[name]
        return self("Model_addOperation", model, code, *listed(*inputs), *listed(*outputs))

    def finish(self, model, inputs, outputs):
        assert (
            self("Model_identifyInputsAndOutputs", model, *listed(*inputs), *listed(*outputs)) == 0
        )
        return self("Model_finish", model)

    def compiled(self, output):
        model = self.model(tensor(2, 3), output)
        assert self.add(model, "NEG", [0], [1]) == self.finish(model, [0], [1]) == 0
        compilation = self.get("Compilation_create", model)
        assert self("Compilation_finish", compilation) == 0
        return compilation


@pytest.fixture
def api(recorder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Api(recorder)


def test_whole_api_is_declared_and_defined(api, recorder):
    header = (recorder / "android" / "NeuralNetworks.h").read_text()
    names = set(re.findall(r"(ANeuralNetworks\w+)\(", header))
    assert len(names) == 69
    assert all(hasattr(api.library, name) for name in names)
    makefile = (recorder / "Makefile").read_text()
    assert all(source.name in makefile for source in recorder.glob("*.c"))


def test_accelerator_is_listed_beside_the_reference_device(api):
    count = api.get("_getDeviceCount", kind=c_uint32).value
    devices = [api.get("_getDevice", k) for k in range(count)]
    names = [api.get("Device_getName", each, kind=c_char_p).value for each in devices]
    kinds = [api.get("Device_getType", each, kind=c_int32).value for each in devices]
    assert dict(zip(names, kinds)) == {b"lstmconv-recorder": 4, b"nnapi-reference": 2}
    assert api("_getDevice", count, byref(c_void_p())) == BAD_DATA


def test_operations_are_sorted_and_misuse_is_rejected(api, tmp_path):
    model = api.model(*[tensor(2)] * 3)
    assert api("Model_setOperandValue", model, 0, b"1234", c_size_t(4)) == BAD_DATA
    assert api.add(model, "NEG", [3], [2]) == BAD_DATA
    assert api.add(model, "NEG", [1], [2]) == api.add(model, "EXP", [0], [1]) == 0
    assert [api.finish(model, [0], [2]), api("Model_finish", model)] == [0, BAD_STATE]
    api("Model_free", model)
    assert operations(tmp_path / "model-1.nnapi.json") == ["EXP", "NEG"]


def test_int8_sequence_lstm_is_rejected(api, capfd):
    graph = json.loads(kernel_case("sequence")[0].read_text())["main"]
    ((name, inputs, outputs),) = (each.values() for each in graph["operations"])
    assert api.add(api.model(*graph["operands"]), name, inputs, outputs) == 0
    signed = [
        tensor(*o["dimensions"], **SIGNED) if "TENSOR" in o["type"] else o
        for o in graph["operands"]
    ]
    assert api.add(api.model(*signed), name, inputs, outputs) == BAD_DATA
    assert f"{name} whose input 0 (input) is a TENSOR_QUANT8_ASYMM_SIGNED" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "inputs", "outputs", "why"),
    [
        ("ADD", [tensor(2)] * 2, [tensor(2)], "2 inputs and 1 outputs"),
        ("ADD", [tensor(2), tensor(2, type="INT32"), scalar(0)], [tensor(2)], "input 1 (b)"),
        ("TANH", [tensor(1, 1, 1, 1, 2)], [tensor()], "of rank 5"),
        ("LESS", [tensor(2)] * 2, [tensor(2)], "output 0 (output)"),
        (
            "FULLY_CONNECTED",
            [tensor(1, 2, **SIGNED), CHANNELS, tensor(2, type="INT32"), scalar(0)],
            [tensor(1, 2, **SIGNED)],
            "input 1 (weights)",
        ),
        ("CONCATENATION", [tensor(2)] * 4, [tensor(6)], "input 3 (axis)"),
        ("CONCATENATION", [*[tensor(2)] * 3, scalar(0)], [tensor(6)], ""),
        ("PACK", [scalar(0), *[tensor(2)] * 3], [tensor(3, 2)], ""),
        ("SPLIT", [tensor(2), scalar(0), scalar(2)], [tensor(1)] * 2, ""),
        ("SVDF", [tensor(2)], [tensor(2)], ""),
    ],
)
def test_operands_must_fit_the_signature(name, inputs, outputs, why, api, capfd):
    places = range(len(inputs + outputs))
    result = api.add(
        api.model(*inputs, *outputs), name, places[: len(inputs)], places[len(inputs) :]
    )
    assert result == (BAD_DATA if why else 0)
    assert why in capfd.readouterr().err


@pytest.mark.parametrize(
    "operand",
    [
        tensor(2, scale=1),
        tensor(2, type="QUANT8_ASYMM"),
        tensor(2, **SIGNED, zeroPoint=128),
        tensor(2, type="QUANT16_SYMM", scale=1, zeroPoint=1),
        scalar(0) | {"dimensions": [1]},
    ],
)
def test_invalid_operand_is_rejected(operand, api, capfd):
    assert api("Model_addOperand", api.model(), typed(operand)) == BAD_DATA
    assert "cannot have" in capfd.readouterr().err


def test_invalid_model_is_not_saved(api, tmp_path):
    twice, unwritten = api.model(*[tensor(2)] * 2), api.model(*[tensor(2)] * 3)
    unscaled = api.model(CHANNELS, tensor(2, 2))
    for model, name in [
        (twice, "NEG"),
        (twice, "EXP"),
        (unwritten, "NEG"),
        (unscaled, "DEQUANTIZE"),
    ]:
        assert api.add(model, name, [0], [1]) == 0
    for axis, scales in [(2, [1, 1]), (0, [1]), (0, [1, 0])]:
        channels = byref(Channels(axis, len(scales), (c_float * 2)(*scales)))
        assert api("Model_setOperandSymmPerChannelQuantParams", unscaled, 0, channels) == BAD_DATA
    assert [api.finish(each, [0], [1]) for each in (twice, unwritten, unscaled)] == [BAD_DATA] * 3
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("declared", "given", "shape"), [((2, 3), (), [2, 3]), ((0, 3), (2, 3), [2, 3]), ((), (), None)]
)
def test_shape_and_duration_after_an_execution(declared, given, shape, api):
    execution = api.get("Execution_create", api.compiled(tensor(*declared)))
    buffer, type_ = ctypes.create_string_buffer(64), typed(tensor(*given)) if given else None
    assert api("Execution_setInput", execution, 0, None, buffer, c_size_t(64)) == BAD_DATA
    assert api("Execution_enableInputAndOutputPadding", execution, True) == 0
    assert api("Execution_setInput", execution, 0, None, buffer, c_size_t(64)) == 0
    assert api("Execution_setOutput", execution, 0, type_, buffer, c_size_t(24)) == 0
    rank, sizes = c_uint32(), (c_uint32 * 2)()
    assert api("Execution_getOutputOperandRank", execution, 0, byref(rank)) == BAD_STATE
    event = api.get("Execution_startComputeWithDependencies", execution, None, 0, c_uint64(0))
    assert api("Event_wait", event) == 0
    assert api.get("Execution_getDuration", execution, 1, kind=c_uint64).value == 2**64 - 1
    results = {
        api("Execution_getOutputOperandRank", execution, 0, byref(rank)),
        api("Execution_getOutputOperandDimensions", execution, 0, sizes),
    }
    assert (results, sizes[: rank.value]) == (({0}, shape) if shape else ({OP_FAILED}, []))
    api("Execution_free", execution)


def test_memory_of_a_driver_and_of_files(api, tmp_path):
    compilation, desc = api.compiled(tensor(2, 3)), api.get("MemoryDesc_create")
    assert api("MemoryDesc_finish", desc) == BAD_DATA
    roles = [api("MemoryDesc_addInputRole", desc, compilation, k, c_float(1)) for k in (0, 1)]
    assert (roles, api("MemoryDesc_finish", desc)) == ([0, BAD_DATA], 0)
    memory, whole = api.get("Memory_createFromDesc", desc), (c_size_t(0), c_size_t(0))
    execution = api.get("Execution_create", compilation)
    assert api("Execution_setInputFromMemory", execution, 0, None, memory, *whole) == 0
    assert (
        api("Model_setOperandValueFromMemory", api.model(tensor(2)), 0, memory, *whole) == BAD_DATA
    )

    def mapped(name, protection):
        (tmp_path / name).write_text(name)
        with (tmp_path / name).open("r+b") as file:
            return api.get(
                "Memory_createFromFd", c_size_t(3), protection, file.fileno(), c_size_t(0)
            )

    source, target = mapped("one", mmap.PROT_READ), mapped("two", mmap.PROT_READ | mmap.PROT_WRITE)
    assert [api("Memory_copy", target, source), api("Memory_copy", source, target)] == [BAD_DATA, 0]
    assert (tmp_path / "two").read_text() == "one"
