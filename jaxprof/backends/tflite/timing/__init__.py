"""Has the agent time a model and its slices, and makes a case of the readings."""
