"""From kernel events and HLO to time by layer, for any device. Nothing here imports JAX."""
