"""Entry points: shell commands, actions for the chat and the agent, and the line protocol of resident programs."""
