"""Own error: each node is computed again, exactly, on the inputs that the side under test gave it."""
