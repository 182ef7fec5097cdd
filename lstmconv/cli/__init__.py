"""The `lstmconv` command: the only part that prints, or picks an exit code."""

from lstmconv.cli.application import app, main

__all__ = ["app", "main"]
