"""What an agent does to its host."""
