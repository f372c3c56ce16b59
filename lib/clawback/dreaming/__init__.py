"""Nightly curation of the lessons: propose candidates, gate them, promote, observe, and roll back."""
