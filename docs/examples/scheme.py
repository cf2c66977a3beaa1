"""A padding scheme: rainbow sft --scheme scheme.py:zigzag"""

import rainbow_padding as rp

zigzag = rp.SchemeRule("one <eos>, then up and down {ids}", period=lambda ids: ids + ids[-2:0:-1])
