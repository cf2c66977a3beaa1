"""GRPO for masked diffusion models, with the likelihood estimators of d1 and d2 (arXiv 2509.21474)."""
