"""Networks, their published files, adapters and special tokens."""
