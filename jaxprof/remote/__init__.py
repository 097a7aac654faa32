"""Reaches the agent, here or over SSH, and sets a board up for it."""
