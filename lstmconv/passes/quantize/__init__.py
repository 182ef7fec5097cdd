"""Changing a model's precision, and carrying quantized models from one format to another."""

from lstmconv.passes.quantize.fusion import fused
from lstmconv.passes.quantize.qdq import as_on_micro, dequantized, spelled_out

__all__ = ["as_on_micro", "dequantized", "fused", "spelled_out"]
