"""The API, the pages, heartbeats and the Temporal gateway."""
