"""An unmasking order: rainbow generate --alg order.py:leftish"""


def leftish(slots):
    """The most confident slot, with a preference for the left."""
    return slots.confidence - 0.02 * slots.place
