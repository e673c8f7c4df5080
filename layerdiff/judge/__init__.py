"""Own error: each node is computed again, exactly, on the inputs that the side under test gave it.

This package knows no backend and no session: it is handed graphs, stores and `Assumptions`.
"""
