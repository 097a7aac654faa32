"""From a request to a saved run."""
