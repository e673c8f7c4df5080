"""What release 5067a9a promised to scripts. Add to these tables; never take from them."""
