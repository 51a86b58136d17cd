"""What transformers decides: files, names, ties and dtypes."""
