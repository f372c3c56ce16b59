"""Budgeted model calls: `call_model` for one completion, and `run_agent` for one isolated run with tools."""
