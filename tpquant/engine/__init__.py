"""Runs a language model token by token."""
