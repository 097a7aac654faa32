"""How a case is measured: one protocol, and a folder for each runtime."""
