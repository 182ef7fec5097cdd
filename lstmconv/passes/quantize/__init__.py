"""Changing a model's precision, and carrying quantized models from one format to another."""

from lstmconv.passes.quantize.fusion import fused
from lstmconv.passes.quantize.spelling import dequantized, spelled_out

__all__ = ["dequantized", "fused", "spelled_out"]
