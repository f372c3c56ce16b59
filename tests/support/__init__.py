"""Shared helpers for tests and benchmarks."""
