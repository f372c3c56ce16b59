"""A real OpenClaw gateway on loopback, with a scripted model and a fake Telegram."""
