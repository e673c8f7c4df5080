"""From evidence to conclusions: a rule to a file, with the facts that it finds. `verdict` has their order."""
