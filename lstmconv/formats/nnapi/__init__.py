"""NNAPI graphs: read from `.nnapi.json`, and written to that or to C."""
