"""Ranks that meet in a real store, each played by a thread."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tb_debugger_plugin.adapters.pytorch import private
from tb_debugger_plugin.adapters.pytorch.checks import store
from tb_debugger_plugin.adapters.pytorch.checks.ranks import Ranks, SharedFault

own = threading.local()


class Group:
    pass


@pytest.fixture
def on_ranks(monkeypatch):
    """Run a function on each of two ranks that have just started, all on one store."""
    shared, group = torch.distributed.HashStore(), Group()
    monkeypatch.setattr(private, "job_store", lambda: shared)
    monkeypatch.setattr(private, "process_group", lambda: group)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: own.rank)

    def run(work, order=(0, 1)):
        joined = {}
        for own.rank in order:
            job = store.JobStore()
            job.join()
            joined[own.rank] = job, Ranks(job, "nonfinite")
            joined[own.rank][1].set_armed(True)

        def play(rank):
            own.rank = rank
            return work(rank, *joined[rank])

        with ThreadPoolExecutor() as pool:
            return list(pool.map(play, sorted(joined)))

    return run


def vote(verdicts):
    return lambda rank, job, ranks: (job.take_census(), ranks.agree(1, verdicts[rank]))


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_restarted_job_hears_nothing_of_its_earlier_verdicts(on_ranks, order):
    assert on_ranks(vote(["gradient", "clean"])) == [(None, "gradient")] * 2
    assert on_ranks(vote(["clean", "clean"]), order) == [(None, "clean")] * 2


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_ranks_meet_again_after_a_start_that_only_one_survived(on_ranks, monkeypatch, order):
    with monkeypatch.context() as impatient:
        impatient.setattr(store, "PATIENCE_SECONDS", 0)
        assert on_ranks(vote(["loss"]), order=[0]) == [(1, None)]
    assert on_ranks(vote(["clean", "loss"]), order) == [(None, "loss")] * 2


def test_no_rank_enters_a_collective_op_that_another_has_failed_to_reach(on_ranks):
    def replay(rank, job, ranks):
        shared = SharedFault(ranks)
        entered = [shared.all_enter_collective() for _ in range(2 if rank else 4)]
        shared.leave()
        return entered

    assert on_ranks(replay) == [[True, True, False, False], [True, True]]


def test_a_fault_that_one_rank_has_alone_does_not_keep_the_ranks_from_sharing_the_next(on_ranks, monkeypatch):
    monkeypatch.setattr(Ranks.agree, "__defaults__", (0.05,))
    has_given_up = threading.Barrier(2, lambda: monkeypatch.setattr(Ranks.agree, "__defaults__", (60,)))

    def faults(rank, job, ranks):
        is_first_shared = SharedFault(ranks).is_on_all_ranks() if rank else None
        has_given_up.wait()
        return is_first_shared, SharedFault(ranks).is_on_all_ranks()

    assert on_ranks(faults) == [(None, True), (False, True)]
