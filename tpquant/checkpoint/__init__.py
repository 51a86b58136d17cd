"""Loads, saves and updates models, a shard at a time.

Start at `load.py`, `save.py` or `update.py`. They build on, from the top: `writers`, `hf`, `readers`, `lazy` and `io`.
"""
