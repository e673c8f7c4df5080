"""The small change to a node that reproduces its wrong result."""
