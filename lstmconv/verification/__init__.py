"""Proves that two models compute the same thing, on their real runtimes."""
