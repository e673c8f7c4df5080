"""Where a side's numbers come from: a registry, and a folder for each runtime.

Other packages ask what a backend can do, through its `Traits` and the classes of `capabilities`, and never which it
is. Runtimes themselves are imported in worker processes only.
"""
