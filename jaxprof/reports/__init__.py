"""A run as text: for a terminal, a spreadsheet, Markdown or a notebook."""
