"""Outputs that were saved elsewhere."""
