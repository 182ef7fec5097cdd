"""Matches the graphs of two models, and finds inputs that show where they differ."""
