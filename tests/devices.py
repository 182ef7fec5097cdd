"""CompiledModel, its GPU accelerator and LiteRT.js, called as their own guides show.

The GPU is Chromium's software Vulkan device. It shows what loads and what is right, in float32.
"""

import os
import shutil
from ctypes.util import find_library
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import compiled_model
from ai_edge_litert.interpreter import Interpreter

from tests.support import ROOT

CHROMIUM = shutil.which("chromium")
MODULES = ROOT / "tests" / "browser" / "node_modules"
DRIVER = next(Path("/usr/lib").glob("chromium*/vk_swiftshader_icd.json"), None)
if DRIVER:
    os.environ["VK_ICD_FILENAMES"] = str(DRIVER)

needs_gpu = pytest.mark.skipif(
    not (DRIVER and find_library("vulkan")),
    reason="the GPU accelerator needs the packages chromium and libvulkan1",
)
needs_browser = pytest.mark.skipif(
    not (CHROMIUM and MODULES.exists() and find_spec("playwright")),
    reason="LiteRT.js needs chromium, and `npm install --prefix tests/browser`",
)

FLAGS = """--enable-unsafe-webgpu --use-webgpu-adapter=swiftshader --enable-unsafe-swiftshader
    --disable-quic --no-first-run --disable-background-networking --disable-component-update
    --disable-sync"""
PAGE = """<script type="importmap">
{"imports": {"@litertjs/wasm-utils": "./node_modules/@litertjs/wasm-utils/dist/index.js"}}
</script>"""
START = """async () => {
  window.litert = await import('./node_modules/@litertjs/core/dist/index.js');
  await litert.loadLiteRt('./node_modules/@litertjs/core/wasm/', {jspi: true});
}"""
CALL = """async ([bytes, accelerator, feeds]) => {
  const model = await litert.loadAndCompile(Uint8Array.fromHex(bytes), {accelerator});
  const arrays = {float32: Float32Array, int32: Int32Array, uint8: Uint8Array};
  const tensor = ([type, shape, values]) => new litert.Tensor(new arrays[type](values), shape);
  const results = await model.run(feeds.map(tensor));
  const read = async each => [Array.from(each.type.layout.dimensions), [...await each.data()]];
  return Promise.all(results.map(read));
}"""


@cache
def environment():
    """Making a device takes long, so all the models share one."""
    folder = str(Path(compiled_model.__file__).parent)
    options = compiled_model.EnvironmentOptions(runtime_path=folder)
    return compiled_model.Environment.create(options=options)


class Compiled:
    """It uses the buffers that CompiledModel offers, and fails if one is too small."""

    def __init__(self, path, gpu=False):
        kinds = compiled_model.HardwareAccelerator
        options = compiled_model.Options(
            hardware_accelerators=kinds.CPU | (kinds.GPU if gpu else 0),
            gpu_options=compiled_model.GpuOptions(enforce_f32=True),
        )
        self.model = compiled_model.CompiledModel.from_file(
            str(path), environment=environment(), options=options
        )
        self.is_accelerated = self.model.is_fully_accelerated()
        self.signature = self.model.get_signature_by_index(0)
        runner = Interpreter(str(path)).get_signature_runner(self.signature["key"])
        self.types = {name: each["dtype"] for name, each in runner.get_input_details().items()}

    def resize(self, *arrays):
        """Return the shapes that the outputs are said to have, before the call."""
        model, key = self.model, self.signature["key"]
        for name, array in zip(self.signature["inputs"], arrays, strict=True):
            if list(model.get_input_tensor_details(key)[name]["shape"]) != list(array.shape):
                model.resize_input_tensor_by_name(key, name, array.shape)
        details = model.get_output_tensor_details(key)
        return [tuple(details[name]["shape"]) for name in self.signature["outputs"]]

    def __call__(self, *arrays):
        model, shapes = self.model, self.resize(*arrays)
        inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
        for buffer, array, name in zip(inputs, arrays, self.signature["inputs"]):
            buffer.write(np.ascontiguousarray(array, self.types[name]).reshape(-1))
        model.run_by_index(0, inputs, outputs)
        details = model.get_output_tensor_details(self.signature["key"])
        types = (np.dtype(details[name]["dtype"]).type for name in self.signature["outputs"])
        return [
            np.reshape(buffer.read(int(np.prod(shape)), type_), shape)
            for buffer, shape, type_ in zip(outputs, shapes, types)
        ]


class Browser:
    """Headless Chromium. A page's files are handed to it, so there is no server."""

    def __init__(self, chromium):
        self.browser = chromium
        self.page = self.open(PAGE)
        self.page.evaluate(START)

    def open(self, html, folder=None):
        def serve(route):
            name = route.request.url.removeprefix("http://localhost/")
            if not name:
                route.fulfill(body=html, content_type="text/html")
            else:
                is_module = name.startswith(MODULES.name)
                route.fulfill(path=(MODULES.parent if is_module else folder) / name)

        page = self.browser.new_page()
        page.route("**/*", serve)
        page.goto("http://localhost/")
        return page

    def run(self, path, accelerator, *arrays):
        feeds = [[each.dtype.name, each.shape, each.ravel().tolist()] for each in arrays]
        results = self.page.evaluate(CALL, [path.read_bytes().hex(), accelerator, feeds])
        return [np.reshape(values, shape) for shape, values in results]
