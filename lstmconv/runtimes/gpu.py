"""Run a file on LiteRT's GPU accelerator, in float32. What that leaves runs on the CPU."""

from functools import cache
from pathlib import Path

from ai_edge_litert import compiled_model as litert

from lstmconv.runtimes import compiled_model


@cache
def _environment() -> litert.Environment:
    """Making a device takes long, so all the files share one."""
    folder = str(Path(litert.__file__).parent)
    return litert.Environment.create(options=litert.EnvironmentOptions(runtime_path=folder))


class Session(compiled_model.Session):
    @staticmethod
    def compile(content: bytes) -> litert.CompiledModel:
        kinds = litert.HardwareAccelerator
        options = litert.Options(
            hardware_accelerators=kinds.GPU | kinds.CPU,
            gpu_options=litert.GpuOptions(enforce_f32=True),
        )
        return litert.CompiledModel.from_buffer(
            content, environment=_environment(), options=options
        )
