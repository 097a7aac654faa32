"""The JAX back end: compiles a model and its layers with XLA, and measures them."""
