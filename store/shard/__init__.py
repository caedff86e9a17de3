"""One shard's data: jobs, revisions, rollouts, tasks, placements and secrets."""
