"""A loss weighting: rainbow sft --loss_weights loss_weights.py:even"""


def even(masked, p, answer, group):
    """Every masked token of a step counts alike, whatever its row's mask rate p."""
    return masked / masked.sum().clamp(min=1)
