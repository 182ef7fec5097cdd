"""Following a batch or a time axis through a graph, and giving it another size."""
