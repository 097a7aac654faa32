"""Compiles a model and its layers for a device or a mesh."""
