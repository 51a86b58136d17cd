"""Hooks around the calls of a sharded model."""
