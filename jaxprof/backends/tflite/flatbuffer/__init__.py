"""Reads, cuts and writes .tflite files, and counts what their ops cost."""
