"""What the agent has learned: the store, how lessons get into it, and how they reach the agent."""
