"""Post-training for masked diffusion language models."""
