"""A job's per-layer tables: when to trace, and how a traced program's layers are named."""
