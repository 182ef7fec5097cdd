"""TFLite in and out."""
