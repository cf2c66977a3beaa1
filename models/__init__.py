"""This folder holds the networks, and reads their published files, adapters and special tokens."""
