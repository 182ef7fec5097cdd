"""Convert LSTM models among TFLite, ONNX and Android NNAPI, and prove each conversion."""
