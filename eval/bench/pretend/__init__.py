"""A pretend accelerator, on which the code's GPU path runs without a GPU."""
