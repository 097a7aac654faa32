"""Two or more runs, layer by layer: which rows pair, what changed, and whether it is real."""
