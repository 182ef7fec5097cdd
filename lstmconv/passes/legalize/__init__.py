"""Reducing a model to the nodes that a target supports."""
