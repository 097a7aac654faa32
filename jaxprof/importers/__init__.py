"""Other tools' profiles as runs: one module for each format. Nothing here imports JAX."""
