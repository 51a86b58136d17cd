"""Files: safetensors, JSON, staged writes and the hub. Nothing here knows of a model's modules."""
