"""Batch invariance: makes a token's logits depend on its prefix alone.

functions.py and attention.py give the invariant kernels a backward. forwards.py has what modules run in place of their
own code, recognition.py says which gets what, and apply.py installs them. packing.py keeps packed sequences apart.
"""
