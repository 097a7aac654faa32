"""How a run is written to a file, and how the files of every release are read."""
