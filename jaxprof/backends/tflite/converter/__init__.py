"""Converts a traced model to TFLite, checks it, and maps its ops back to the layers."""
