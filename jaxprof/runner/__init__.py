"""A request to a plan of cases, and their outcomes to a saved run."""
