"""Starts ranks, or joins those that torchrun started, and gives each its cores or its GPU."""
