"""Messages to the owner: the queue, its daily budgets and active hours, and delivery through the gateway."""
