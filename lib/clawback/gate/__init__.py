"""Verdicts on the events of a turn: rule enforcement, loop detection, incidents, and alerts about failures."""
