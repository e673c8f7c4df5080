"""Runs that outlast their command: keeping them, opening them, and looking at one node."""
