"""A report as terminal text, a page or the triage screen. Nothing here starts any work."""
