"""The calls that torch or JAX must differentiate or trace."""
