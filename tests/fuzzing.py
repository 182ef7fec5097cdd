"""Damaged models, and what lstmconv must do with them. scripts/fuzz.py runs this at length."""

import contextlib
import json
import shutil

import numpy as np
import onnx

import lstmconv
from tests.support import FIXTURES

SUFFIXES = [".onnx", ".tflite", ".nnapi.json"]
NUMBERS = [0, 1, 2, 3, 4, 5, 7, 64, 255, 1000, 65536, 2**24, 2**31 - 1, -1, -2, -(2**31)]
JSON_VALUES = [*NUMBERS, 2**64, 0.5, 1e300, None, True, "", "nan", [], [0], [2**31] * 3, {}]


def seeds(folder):
    """Intact models by suffix, in `folder`: the fixtures, and conversions that add other forms."""
    for path in [*FIXTURES.glob("*.onnx"), *FIXTURES.glob("*.tflite")]:
        shutil.copy(path, folder)
    calibration = {
        "quantize": "int8",
        "calibration": dict(np.load(FIXTURES / "gestures_calibration.npz")),
    }
    calibration["calibration"] = {"x": calibration["calibration"]["x"][:4]}
    for suffix in SUFFIXES:
        for name, source, options in [
            ("int8", "gestures.onnx", calibration),
            ("hybrid", "gestures.onnx", {"quantize": "dynamic"}),
            ("clip", "keras2_long_memory.tflite", {}),
            ("both", "keras2_bidirectional.tflite", {"state": "explicit"}),
            ("crnn", "pytorch_crnn.onnx", {"shapes": {"image": (1, 1, 16, 12)}}),
        ]:
            lstmconv.convert(FIXTURES / source, folder / f"{name}{suffix}", verify=False, **options)
    features = ["peephole", "projection", "layer-norm"]
    lstmconv.make(folder / "made.nnapi.json", kind="bidirectional", features=features, verify=False)
    return {suffix: sorted(folder.glob(f"*{suffix}")) for suffix in SUFFIXES}


def cut(data, random):
    return data[: random.randrange(len(data) + 1)]


def flip_bits(data, random):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 8])):
        data[random.randrange(len(data))] ^= 1 << random.randrange(8)
    return bytes(data)


def replace_small_word(data, random):
    """Sizes, indexes and offsets are small 32-bit numbers, and weights are not."""
    words = np.frombuffer(data[: len(data) // 4 * 4], "<i4").copy()
    place = random.choice(np.flatnonzero((words > -100) & (words < 300)).tolist())
    words[place] = random.choice([*NUMBERS, words[place] + 1, words[place] - 1])
    return words.tobytes() + data[words.nbytes :]


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in value if field.is_repeated else [value]:
                yield from _messages(child)


def edit_onnx_field(data, random):
    model = onnx.load_from_string(data)
    messages = list(_messages(model))
    message = random.choice([each for each in messages if each.ListFields()])
    field, value = random.choice(message.ListFields())
    alike = [getattr(each, field.name) for each in messages if type(each) is type(message)]
    with contextlib.suppress(ValueError, TypeError, AttributeError, IndexError):
        if random.random() < 0.15:
            message.ClearField(field.name)
        elif field.is_repeated and random.random() < 0.3:
            del value[random.randrange(len(value))]
        elif field.is_repeated:
            other = random.choice(random.choice(alike)) if field.type == field.TYPE_STRING else None
            value[random.randrange(len(value))] = other or random.choice(NUMBERS)
        elif field.name == "raw_data" and len(value) % 8 == 0:
            message.raw_data = np.int64(random.choice([*NUMBERS, 2**62])).tobytes() + value[8:]
        else:
            setattr(
                message, field.name, random.choice(NUMBERS if isinstance(value, int) else alike)
            )
    return model.SerializeToString()


def _places(item):
    for key, value in item.items() if isinstance(item, dict) else list(enumerate(item))[:64]:
        yield item, key
        if isinstance(value, dict | list):
            yield from _places(value)


def edit_json_value(data, random):
    document = json.loads(data)
    places = list(_places(document))
    parent, key = random.choice(places)
    alike = [
        other[name]
        for other, name in places
        if name == key and type(other[name]) is type(parent[key])
    ]
    if random.random() < 0.15:
        del parent[key]
    else:
        parent[key] = json.loads(
            json.dumps(random.choice(random.choice([JSON_VALUES, alike, alike])))
        )
    return json.dumps(document).encode()


DAMAGE = {
    ".onnx": [cut, *[flip_bits] * 3, *[edit_onnx_field] * 6],
    ".tflite": [cut, *[flip_bits] * 3, *[replace_small_word] * 6],
    ".nnapi.json": [cut, *[flip_bits] * 2, *[edit_json_value] * 7],
}


def damaged(originals, suffix, random):
    """A damaged file, beside the original so that it finds the same weights."""
    original = random.choice(originals[suffix])
    path = original.with_name("damaged")
    path.write_bytes(random.choice(DAMAGE[suffix])(original.read_bytes(), random))
    return path


def outcome(path, random, verify=False):
    """Convert the file, and run it. Any exception but a proper refusal is a fault."""
    target = path.with_name("out") / f"model{random.choice(SUFFIXES)}"
    target.parent.mkdir(exist_ok=True)
    try:
        model = lstmconv.load(path)
        shapes = {i.name: [n if isinstance(n, int) else 8 for n in i.shape] for i in model.inputs}
        lstmconv.save(model, target, verify=verify)
        lstmconv.run(model, {i.name: np.zeros(shapes[i.name], i.dtype) for i in model.inputs})
    except (lstmconv.InvalidModelError, lstmconv.UsageError):
        return "rejected"
    except lstmconv.UnsupportedError:
        return "refused"
    return "converted"
