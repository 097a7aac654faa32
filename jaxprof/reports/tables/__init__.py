"""What the tables of a run say, before they are laid out for any one medium."""
