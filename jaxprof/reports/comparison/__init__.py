"""What a comparison says, in each format."""
