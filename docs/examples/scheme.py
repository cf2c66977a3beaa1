"""Padding schemes: rainbow sft --scheme scheme.py:countdown"""

import rainbow_padding as rp


def countdown(tail):
    """Each pad tells how many slots are left after it, modulo K, so every canvas ends in the first pad."""
    slots_left = reversed(range(tail.length - 1))
    return [tail.eos] + [tail.pads[left % len(tail.pads)] for left in slots_left]


def eos_each_cycle(tail):
    """The <eos> comes again after each round of the pads."""
    cycle = [tail.eos, *tail.pads]
    return [cycle[slot % len(cycle)] for slot in range(tail.length)]


zigzag = rp.SchemeRule("one <eos>, then up and down {ids}", period=lambda ids: ids + ids[-2:0:-1])
