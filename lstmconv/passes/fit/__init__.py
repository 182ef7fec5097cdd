"""Fitting a model to a target."""
