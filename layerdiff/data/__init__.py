"""Input and output files, and the tensor store on disk."""
