"""Any-order causal attention (d2, arXiv 2509.21474), and the fine-tuning that teaches it to a model."""
