"""Facts to sentences. No other package words a finding, and nothing reads a sentence back.

A file here words the facts of the diagnosis file of the same name. `report` puts them together.
"""
