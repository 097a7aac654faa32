"""The one way to run jaxprof in another process or on another machine.

This package knows nothing of cases or changes. It carries a task there, and its replies back.
"""
