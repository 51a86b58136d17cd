"""What tpquant knows of modules: their kinds, the state that it keeps on them, and their weights."""
