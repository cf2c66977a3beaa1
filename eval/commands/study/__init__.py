"""Grids of training and decoding settings, run over seeds."""
