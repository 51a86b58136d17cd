"""The state of a sharded model: state dicts, optimizers, gradient norms and adapters."""
