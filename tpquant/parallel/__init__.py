"""Splitting models across ranks: styles say how one module is split, and plans say which gets which."""
