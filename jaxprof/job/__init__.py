"""Profiles a whole job from inside its process, for `jaxprof run` and `jaxprof.record`."""
