"""The library's calls, a module for each job. `lstmconv` re-exports the public names."""
