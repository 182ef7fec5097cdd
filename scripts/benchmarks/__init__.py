"""The sections of scripts/benchmark.py. Each `measure` yields rows."""
