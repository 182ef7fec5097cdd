"""Find where two models diverge, and why."""
