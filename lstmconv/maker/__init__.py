"""Test models: one LSTM layer from arrays, from a recipe and a seed, or a suite of them."""
