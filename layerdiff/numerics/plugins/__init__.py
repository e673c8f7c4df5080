"""Files for --ops that are used by default. Each stands alone, so that it can be copied."""
