"""Read and write TFLite."""
