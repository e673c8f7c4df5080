"""Searches that narrow a failure down by building again."""
