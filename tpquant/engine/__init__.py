"""Generates tokens for many requests at once.

requests.py, block_manager.py and scheduler.py decide what runs, and know no tensors. model_runner.py runs it through
kv_cache.py and graphs.py, on the copy that model_copy.py makes. core.py keeps all those in step with the model, whose
changes snapshot.py notices. sampler.py picks the tokens, drafts.py guesses them ahead, and generator.py loops.
"""
