"""Tokenized rows to train on."""
