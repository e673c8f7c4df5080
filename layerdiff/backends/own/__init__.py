"""A runtime of the user's own, behind one function."""
