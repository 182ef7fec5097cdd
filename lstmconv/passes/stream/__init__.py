"""Turning a model of whole sequences into one that takes a few steps a call."""
