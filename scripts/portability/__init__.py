"""The parts of `other_runtimes.py`."""
