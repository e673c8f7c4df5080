"""`layerdiff bisect`: narrowing a failure down by building again."""
