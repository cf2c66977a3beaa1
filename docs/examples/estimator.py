"""An RL estimator: rainbow rl --method estimator.py:early"""

import torch

import rainbow_padding as rp


class EarlyMerge(rp.StepMerge):
    """Short segments come first, and long segments last."""

    def bounds(self, device):
        n = torch.arange(self.num_segments + 1, device=device)
        return n**2 * self.num_steps // self.num_segments**2


early = rp.Method(standard=EarlyMerge, is_segmented=True)
