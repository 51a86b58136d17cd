"""Generates tokens for many requests at once.

requests.py, pages.py and scheduler.py decide what runs, and know no tensors. runner.py runs it on the model, through
cache.py and graphs.py, and sampler.py picks the tokens. generator.py is the loop around them.
"""
