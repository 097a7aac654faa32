"""From a function to its layers: trace it, cut the jaxpr, name and cost each piece."""
