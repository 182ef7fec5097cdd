"""Changing a model's precision, and carrying quantized models from one format to another."""

from lstmconv.passes.quantize.fusion import fuse_qdq
from lstmconv.passes.quantize.qdq import dequantized, to_qdq

__all__ = ["dequantized", "fuse_qdq", "to_qdq"]
