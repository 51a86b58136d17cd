"""What transformers decides: which files are read, names, ties, dtypes, and the tokenizer's files."""
