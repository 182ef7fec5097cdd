"""The real runtimes, each run in a child process."""
