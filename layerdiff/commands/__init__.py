"""One flow for each command, which reads like its section of the manual. Each returns its report."""
