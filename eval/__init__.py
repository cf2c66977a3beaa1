"""Benchmarks, sweeps, diagnostics and their reports."""
