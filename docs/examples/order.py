"""An unmasking order: rainbow generate --alg order.py:leftish"""


def leftish(slots):
    """Reveal the most confident slot, with a preference for the left."""
    return slots.confidence - 0.02 * slots.place
