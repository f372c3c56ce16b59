"""The shared library: the run context, atomic files, validated state, logs and stdio. It is independent of OpenClaw."""
