"""What outlasts a command: saved runs, looking at one node of them, and reproducers."""
