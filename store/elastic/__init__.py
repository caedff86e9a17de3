"""What runs on a schedule, and what it measures: autoscaling, rebalancing and cron."""
