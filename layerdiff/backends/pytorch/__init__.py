"""A PyTorch module as the reference."""
