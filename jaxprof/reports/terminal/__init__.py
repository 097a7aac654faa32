"""Tables, messages and progress on a terminal."""
