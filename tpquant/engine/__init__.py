"""Generates tokens for many requests at once.

requests.py, block_manager.py and scheduler.py decide what runs, and know no tensors. model_runner.py runs it through
kv_cache.py and graphs.py, on the copy that model_copy.py makes, and sampler.py picks the tokens. generator.py loops.
snapshot.py notices that the model has changed, and purity.py says whether its steps may be replayed.
"""
