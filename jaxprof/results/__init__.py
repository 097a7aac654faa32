"""What a run found, and how it is kept. Nothing here imports JAX or NumPy."""
