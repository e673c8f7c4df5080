"""What is wrong with a model file, before any input is run."""
