"""The commands that measure a model. Each is a view of `eval.core`."""
