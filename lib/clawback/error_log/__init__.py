"""`.learnings/`, the user- and agent-editable Markdown log, and the ledger of counted failures.

Lock order: acquire the ledger lock before a page lock.
"""
