"""Sharing work out between processes."""

import random
from itertools import chain
from unittest.mock import patch

import pytest
import torch
from trials.forks import two_ranks

from rainbow_padding import UserError
from rainbow_padding.method import processes
from rainbow_padding.method.processes import Processes, split_by_tokens


def tokens_of(part, widths):
    return sum(len(rows) * max(widths[place] for place in rows) for rows in part)


def test_every_row_runs_once_and_no_process_feeds_more_than_with_equal_rows():
    draw = random.Random(0)
    for _ in range(200):
        widths = [draw.randint(1, 1000) for _ in range(draw.randint(0, 20))]
        batch_size = draw.randint(1, 6)
        count = draw.randint(1, 5)
        parts = split_by_tokens(widths, batch_size, count)
        assert len(parts) == count and sorted(chain(*chain(*parts))) == [*range(len(widths))]
        assert all(0 < len(rows) <= batch_size for rows in chain(*parts))
        largest_share = -(-len(widths) // count) * max(widths, default=0)
        assert max(tokens_of(part, widths) for part in parts) <= largest_share


def test_a_wide_group_is_shared_out():
    widths = [300] * 6 + [900] * 6
    assert [tokens_of(part, widths) for part in split_by_tokens(widths, 6, 2)] == [3600, 3600]


def test_items_are_shared_by_their_costs():
    costs = {"a": 1, "b": 5, "c": 2, "d": 1, "e": 1}
    shares = []
    for rank in range(2):
        job = Processes("cpu")
        job.rank = rank
        job.count = 2
        shares.append(sorted(job.even_share(costs)))
    assert shares == [["b"], ["a", "c", "d", "e"]]


def name_a_gpu():
    with patch.object(processes, "choose_device", lambda _: torch.device("cpu")):
        Processes(f"cuda:{Processes('cpu').rank}")
        with pytest.raises(UserError, match="several processes on one GPU"):
            Processes("cuda:0")


def test_processes_cannot_all_name_one_gpu(tmp_path):
    for rank in two_ranks(tmp_path, name_a_gpu):
        rank.finish()
