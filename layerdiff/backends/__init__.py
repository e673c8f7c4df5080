"""One small protocol, and a file for each runtime. Runtimes are imported in worker processes only."""
