"""Rewrites a model into the forms that the converter gets right."""
