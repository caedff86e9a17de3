"""The gate's transactions, and what they read and book."""
