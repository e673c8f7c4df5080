"""`layerdiff mark`: a model, inputs and commands for a device that cannot run layerdiff."""
