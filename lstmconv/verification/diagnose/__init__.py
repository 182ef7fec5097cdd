"""OutputResult where two models diverge, and why."""
