"""Which rank holds which part of a tensor. Nothing here knows a number format."""
