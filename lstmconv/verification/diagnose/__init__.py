"""Finding where two models diverge, and why."""
