"""Reducing a model to the nodes that a target supports."""

from lstmconv.passes.legalize.driver import legalize

__all__ = ["legalize"]
