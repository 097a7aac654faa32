"""The agent that measures on a board. Python 3.6 syntax; it needs NumPy and a TFLite runtime."""
