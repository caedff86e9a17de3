"""The network of tasks with `network: private`. docs/networking.md has the design."""
