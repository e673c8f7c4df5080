"""What an engine computes in, and where its time goes."""
