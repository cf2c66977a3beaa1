"""The commands that are no method and no evaluation."""
