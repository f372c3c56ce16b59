"""Pure string functions, with no I/O: redaction, similarity, Markdown, JSON5, dates and formatting."""
