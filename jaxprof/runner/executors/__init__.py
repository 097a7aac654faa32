"""Where cases are measured."""
