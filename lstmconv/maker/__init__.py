"""Make test models: one LSTM layer from arrays or from a seed, or a suite of them."""
