"""Statistics, rounding and operators on NumPy arrays. Knows no file and no runtime."""
