"""Benchmarks (`speed`) and evaluations (`quality`): python -m tests.bench --help"""
