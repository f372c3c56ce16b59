"""Compare an agent's memory with and without Clawback: python -m tests.bench.trial --help"""
