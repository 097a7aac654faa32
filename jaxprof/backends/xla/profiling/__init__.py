"""Each layer's time inside the compiled model, from the profiler's traces."""
