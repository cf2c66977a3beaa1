"""On this pretend accelerator, the code's GPU path runs without a GPU."""
