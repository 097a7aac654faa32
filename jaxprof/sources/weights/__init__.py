"""A model's weights: from its arguments, from a checkpoint, or newly initialised."""
