"""Where a job's wall time goes: its samples, its functions, its steps and its compiles."""
