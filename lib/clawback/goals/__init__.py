"""The owner's long-term goals."""
