"""TF32, FP16 and BF16 with real rounding, on the CPU."""
