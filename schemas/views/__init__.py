"""What the JSON API takes and returns. The client, the CLI and the pages share these models."""
