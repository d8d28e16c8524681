"""Ranks that don't wait for each other still meet at the same steps."""

import random
import time

import pytest
from torch import distributed

from lightning_extras._utils.ranks import Poll, gather
from tests.support.children import on_ranks
from tests.support.ranks import rank


def poll_at_random(ranks):
    distributed.init_process_group("gloo", rank=rank(), world_size=ranks)
    draw, poll = random.Random(rank()), Poll(shared=True)
    meetings, wishes, wanted = [], 0, False
    for step in range(300):
        time.sleep(draw.choice([0, 0, 0, 0.003]))
        if not wanted and draw.random() < 0.02:
            wanted, wishes = True, wishes + 1
        if poll.any_rank(wanted):
            steps, wants = zip(*gather((step, wanted)), strict=True)
            assert set(steps) == {step} and any(wants)
            meetings.append(step)
            wanted = False
    gather(None)
    return meetings, wishes


@pytest.mark.slow
def test_all_ranks_meet_at_the_same_steps_and_only_when_one_wants_to():
    results = on_ranks(poll_at_random, 3, ranks=3)
    assert all(meetings == results[0][0] for meetings, _ in results)
    assert len(results[0][0]) >= max(wishes for _, wishes in results) - 1 > 1


@pytest.mark.two_ranks
def test_a_rank_runs_ahead_and_one_that_is_behind_books_its_next_step():
    distributed.init_process_group("gloo", rank=rank(), world_size=2)
    poll = Poll(shared=True)
    if rank() == 0:
        assert [poll.any_rank(False) for _ in range(3)] == [False] * 3
    gather(None)
    if rank() == 1:
        assert [poll.any_rank(True) for _ in range(3)] == [False] * 3
    gather(None)
    assert poll.any_rank(rank() == 1)
    gather(None)
    assert not poll.any_rank(False)
    gather(None)


@pytest.mark.two_ranks
def test_a_backend_without_a_store_agrees_through_a_collective():
    distributed.init_process_group("gloo", rank=rank(), world_size=2)
    distributed.get_backend = lambda *_: "mpi"
    poll = Poll(shared=True)
    assert [poll.any_rank(False), poll.any_rank(rank() == 1)] == [False, True] and poll._store is None
