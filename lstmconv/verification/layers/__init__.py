"""Compare the layers of two models, and aim probes at the differences."""
