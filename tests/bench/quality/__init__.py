"""Accuracy evaluations."""
