"""The options that the command line and Python share, each declared once."""
