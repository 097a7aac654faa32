"""The JAX back end: compiles each layer by itself, and times it."""
