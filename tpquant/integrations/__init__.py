"""Code for other libraries. Each module imports its library, so import it only when it is needed."""
