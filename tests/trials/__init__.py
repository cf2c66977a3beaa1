"""Trials of what long runs on large models meet. Each script has a short form among the tests."""
