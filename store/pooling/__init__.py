"""Who holds which host: entitlements, profile switches, loans and swaps."""
