"""The method: evidence, rules that read it, and searches that narrow it down. It returns facts, and no sentence."""
