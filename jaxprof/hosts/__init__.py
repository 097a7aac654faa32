"""SSH, and the line to the agent on another machine or on this one."""
