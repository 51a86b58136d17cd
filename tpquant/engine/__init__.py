"""Generates tokens for many requests at once.

requests.py, pages.py and scheduler.py decide what runs, and know no tensors. runner.py runs it through cache.py and
graphs.py, on the copy that model_copy.py makes, and sampler.py picks the tokens. generator.py is the loop around them.
snapshot.py notices that the model has changed, and purity.py says whether its steps may be replayed.
"""
