"""The built-in networks: plain Flax, one self-contained file each."""
