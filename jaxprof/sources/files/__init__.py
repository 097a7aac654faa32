"""The files that a model is built from: which they are, and which may go to a host."""
