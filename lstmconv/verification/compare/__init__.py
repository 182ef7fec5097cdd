"""Running two models on the same inputs, and judging the results."""
