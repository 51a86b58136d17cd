"""Reading and writing models, a shard at a time."""
