"""The `repair` command: from a model that stops early to an adapter and the proof."""
