"""Benchmarks through lm-eval: the model, the tasks and the commands."""
