"""`clawback.json`: its schema, loading and editing, and the schedule that it defines."""
