"""Where a runtime's worker runs: in this interpreter, or in a far one that a command starts.

Both ends of a link are here. The far end is `boot.py` and `server.py`, with what they import.
"""
