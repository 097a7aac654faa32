"""An adapter for each framework, which makes a `Model` and marks its modules' calls."""
