"""What can be worked out from a run: views of its rows, and how far to trust them."""
