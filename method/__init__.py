"""The sampler, the training loop and the objectives that run on them."""
