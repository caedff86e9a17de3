"""Long-running processes: the scheduler, the agent and the dev stack."""
