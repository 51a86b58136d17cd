"""Writing: one module for each format, the choice between them, and what becomes of the files in the way."""
