"""Tokens, sign-in links and secrets."""
