"""The least that must stay in full precision for a model to meet its target."""
