"""What the tables of a whole job say."""
