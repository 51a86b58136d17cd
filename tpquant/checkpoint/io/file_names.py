"""The names that files have in a Hugging Face model folder."""

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATES = "additional_chat_templates"  # a folder

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"  # in its place, if the weights are in several files
INDEX_SUFFIX = ".safetensors.index.json"

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
