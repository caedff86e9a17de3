"""The region's directory: tokens, each entitlement's shard, and other regions."""
