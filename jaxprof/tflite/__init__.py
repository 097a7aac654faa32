"""Converts models to TFLite, cuts them into slices, and maps their ops back to layers."""
