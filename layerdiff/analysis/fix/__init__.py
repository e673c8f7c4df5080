"""`layerdiff fix`: the least to keep in full precision, and the file that proves it."""
