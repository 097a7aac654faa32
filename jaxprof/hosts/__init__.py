"""Other machines: SSH, the link to an agent there or on this machine, and Slurm's jobs."""
