"""Which spikes become a run's new normal, on a regression that trains under the agent."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.least_squares import LeastSquares

from tb_debugger_plugin.agent.faults.response import FaultExit
from tb_debugger_plugin.agent.faults.spikes.normal import NewNormal, Sighting
from tb_debugger_plugin.agent.faults.spikes.rule import Spike
from tb_debugger_plugin.agent.stops.pauses import Release

START = 100
seeded = settings(deadline=None, derandomize=True, database=None)


def source(job, every, offset=30.0):
    return lambda step: job.batch(offset) if step >= START and step % every == 0 else None


def with_bad_row(job, row, seed):
    x, y = job.batch()
    x[row], y[row] = np.random.default_rng(seed).normal(size=x.shape[1]), 999
    return x, y


@settings(seeded, max_examples=12)
@given(st.integers(0, 99), st.sampled_from([1, 2, 10, 20, 100]), st.sampled_from([30, 1e3, 1e6]), st.booleans())
def test_a_new_source_is_let_through_and_what_is_worse_is_not(seed, every, offset, can_replay):
    job = LeastSquares(seed, can_replay)
    returns = 4 if can_replay and every > 1 else 8
    job.train(START + (returns + 2) * every + 30, source(job, every, offset))
    expected = [*range(START, START + returns * every, every), job.step, job.step + 1]
    job.update(job.batch(100 * offset))
    job.update(job.batch(np.nan))
    assert job.skipped == expected

    job.rate = 5.0
    with pytest.raises(FaultExit):
        job.train(60, source(job, every, offset))
    assert np.isfinite(job.weight).all() and not job.session.error_boundary.error


def test_it_is_said_once(capfd):
    job = LeastSquares()
    job.train(400, source(job, 10))
    assert (text := capfd.readouterr().err).count("new normal") == 1
    assert "since step 100" in text and "From step 140 on" in text


@pytest.mark.parametrize(
    "offsets",
    [
        {100: 30, 110: 30, 120: 30, 130: 30},
        dict.fromkeys([*range(100, 107), *range(150, 157)], 30),
        {100 + 20 * place: 30 * 10**place for place in range(8)},
        dict.fromkeys(range(100, 2000, 400), 30),
    ],
    ids=["a few", "two bursts", "unlike each other", "far apart"],
)
def test_bad_batches_stay_skipped(offsets):
    job = LeastSquares()
    job.train(max(offsets) + 5, lambda step: job.batch(offsets[step]) if step in offsets else None)
    assert job.skipped == list(offsets)


@pytest.mark.parametrize(("examples", "skips"), [(1, 15), (3, 15), (99, 8)])
def test_corrupt_examples_are_skipped_in_every_epoch_unless_ever_new_ones_come(examples, skips):
    job = LeastSquares()
    job.train(START).train(150, lambda step: None if step % 10 else with_bad_row(job, step % 7, step // 10 % examples))
    assert job.skipped == list(range(START, START + 10 * skips, 10))


@pytest.mark.parametrize("can_replay", [True, False])
@pytest.mark.parametrize("has_source", [True, False])
@pytest.mark.parametrize("growth", [1.03, 1.3, 30])
def test_a_rate_that_grows_too_large_is_stopped(can_replay, has_source, growth):
    job = LeastSquares(can_replay=can_replay)
    batch_at = source(job, 10, 30 * has_source)
    job.train(250, batch_at)
    with pytest.raises(FaultExit):
        for _ in range(200):
            job.rate = min(1.5, job.rate * growth)
            job.train(1, batch_at)
    assert np.isfinite(job.weight).all()


def test_weights_that_the_program_spoils_are_stopped():
    job = LeastSquares().train(START)
    job.weight = job.weight * 50
    with pytest.raises(FaultExit):
        job.train(10)


def test_a_new_normal_ends_once_it_stays_away():
    job = LeastSquares()
    job.rate = 0.001
    job.train(200, source(job, 10)).train(150).update(job.batch(30))
    assert job.skipped == [100, 110, 120, 130, 350]


@pytest.mark.parametrize(("release", "stops"), [(Release.RESUMED, 8), (Release.LET_THROUGH, 4)])
def test_in_the_tab_only_spikes_that_the_user_lets_through_count(monkeypatch, release, stops):
    monkeypatch.setattr("tb_debugger_plugin.agent.setup.Setup.can_pause", True)
    job = LeastSquares(on_fault="pause")
    job.session.control.pause_at = lambda stop, fault: release
    assert job.train(START + 8 * 50, source(job, 50)).session.faults.responder.count == stops


def test_a_pause_that_nobody_attends_counts_as_a_skip():
    job = LeastSquares(on_fault="pause")
    assert job.train(200, source(job, 10)).skipped == [100, 110, 120, 130]


@pytest.mark.parametrize(("optimizers", "faults"), [(1, 8), (2, 8), (3, 9)])
def test_optimizers_that_take_turns_all_learn_a_lasting_change_before_skipping_gives_up(optimizers, faults):
    normals, spike, step = [NewNormal() for _ in range(optimizers)], Spike("sudden", "loss", 99, 1, 2, 0), 0
    while not (normal := normals[step % optimizers]).covers(step, spike, 0.1, 0.1):
        normal.add(Sighting(step, spike, 99, None, 0.1, True, in_a_row=step + 1), 1)
        step += 1
    assert step == faults and all(each.level for each in normals)


@settings(seeded, max_examples=60)
@given(st.lists(st.tuples(st.integers(1, 400), st.floats(2, 1e12), st.booleans(), st.none() | st.integers(0, 9))))
def test_the_ceiling_is_never_far_above_a_size_that_has_come_three_times(events):
    normal, step, in_a_row, values = NewNormal(), 0, 0, []
    for gap, value, is_broad, example in events:
        step, in_a_row, spike = step + gap, in_a_row * (gap == 1) + 1, Spike("sudden", "loss", value, 0, 1, step + gap)
        values.append(value)
        for _ in range(2):  # Two ranks see it.
            normal.add(Sighting(step, spike, value, None, 0.1, is_broad, None if is_broad else example, in_a_row), 1)
        assert len(normal.sightings) <= min(len(values), 64)
        if level := normal.level:
            assert len(values) >= 4 and level.loss <= 500 * sorted(values)[-3]
            assert not normal.covers(step, spike, rate=0.4, earlier_rate=0.1)
