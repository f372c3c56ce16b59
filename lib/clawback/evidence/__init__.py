"""Structural analysis of tool calls: outcomes, failures, reusable fixes and provenance. Nothing here calls a model.

Records are msgspec Structs because a sweep creates them for each command and failure of a history.
"""
