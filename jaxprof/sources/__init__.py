"""From what the user names to a function, its weights and its example inputs."""
