"""A run as text: for a terminal, a spreadsheet, Markdown, a notebook or a browser."""
