"""The one reader of conversations: a compact log goes to the model, and its verified findings are stored once.

turns -> `planning` -> `log` (batches) -> `reader` (one call each) -> `validation` -> `results` -> the consumers
"""
