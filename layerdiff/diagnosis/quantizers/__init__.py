"""What each quantizer does to its tensor, and what it alone costs the outputs."""
