"""Which rank holds which part of a tensor: a `Layout` for all ranks along one dim, a `Region` for one rank."""
