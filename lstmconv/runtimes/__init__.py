"""Run model files on the real runtimes, each in a child process."""
