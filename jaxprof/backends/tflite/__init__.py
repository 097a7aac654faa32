"""The back end that runs a model on TFLite, here or on a board."""
