"""Run two models on the same inputs, and judge the results."""
