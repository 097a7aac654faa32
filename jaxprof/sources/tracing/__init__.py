"""Traces a model to a layer graph for each batch, size and dtype, and checks its inputs."""
