"""Listens to a running JAX, through its private modules."""
