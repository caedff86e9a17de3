"""A database that is older than its fleet: the pause, the strays, and their adoption."""
