"""Runs compiled programs in rounds, and measures their time and energy."""
