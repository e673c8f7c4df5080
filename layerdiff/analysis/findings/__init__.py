"""From evidence to findings: a file for each kind of cause, and `verdict` to put them in order."""
