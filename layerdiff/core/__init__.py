"""Reports, options, errors and wording helpers. Depends on the standard library alone."""
