"""Low-precision training from float weights: FP8 recipes, and quantization-aware training (QAT)."""
