"""Files: safetensors, staged writes and the hub."""
