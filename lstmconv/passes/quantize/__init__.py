"""Changing a model's precision, and carrying quantized models from one format to another."""

from lstmconv.passes.quantize.fusion import fuse_qdq
from lstmconv.passes.quantize.qdq import as_on_micro, dequantized, to_qdq

__all__ = ["as_on_micro", "dequantized", "fuse_qdq", "to_qdq"]
