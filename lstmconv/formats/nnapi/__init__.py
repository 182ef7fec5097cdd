"""Read NNAPI graphs from `.nnapi.json`, and write them to that or to C."""
