"""A simulated month of initiative and dreaming. Usage: python -m tests.bench.trial.month --help"""
