"""Low-precision training: float weights, with FP8 products in the forward and backward passes."""
