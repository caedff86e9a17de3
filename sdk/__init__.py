"""What service teams import."""
