"""All code that depends on OpenClaw: its config, paths, gateway, runtimes and transcripts.

Transcripts flow through `database` or `jsonl` (sources), `events`, `assembly` (turns) and `feed` (new turns).
"""
