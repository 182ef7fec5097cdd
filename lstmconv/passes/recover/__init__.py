"""Recovers LSTMs, GRUs and plain RNNs from loops and from cells decomposed into ordinary ops."""

from lstmconv.passes.recover.driver import recover

__all__ = ["recover"]
