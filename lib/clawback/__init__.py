"""Make an OpenClaw agent stop repeating its mistakes and earn the right to act unasked."""

__version__ = "0.2.0"
