"""Files that other programs read: CSV, Markdown, notebooks and traces."""
