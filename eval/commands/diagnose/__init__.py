"""The `diagnose` command: the paper's analyses of overflow."""
