"""Standalone C: a model as one source file and its header, with no runtime."""
