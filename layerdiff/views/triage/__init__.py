"""The triage screen, on Textual."""
