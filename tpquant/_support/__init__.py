"""What every other package leans on, and that knows nothing of quantizing."""
