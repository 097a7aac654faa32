"""Reads a user's examples one at a time, and scores a model's outputs on them."""
