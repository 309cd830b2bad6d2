"""The spike rule on synthetic series of losses and gradient norms."""

import math
import pickle
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tb_debugger_plugin.agent.faults.spikes.blind_spots import BlindSpot
from tb_debugger_plugin.agent.faults.spikes.rule import Spike, SpikeRule

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def noisy(count, level=1.0, spread=0.1, seed=0):
    generator = random.Random(seed)
    return [level * generator.lognormvariate(0, spread) for _ in range(count)]


def learning(count, seed=0):
    """A loss that falls from 4 and settles at 1."""
    return [(1 + 3 * 0.95**step) * noise for step, noise in enumerate(noisy(count, seed=seed))]


def feed(rule, losses, norms=None, start=0, skip=False, rows=32):
    """Gives the spikes by their steps. With `skip`, their updates are not applied."""
    spikes = {}
    for step, (loss, norm) in enumerate(zip(losses, norms or [None] * len(losses), strict=True), start):
        spike = rule.judge(step, loss, norm)
        if not spike and (fall := rule.fall(step, loss)) and fall.rows <= rows:
            spike = fall.spike
        if spike:
            spikes[step] = spike
        if not (spike and skip):
            rule.accept(step, loss, norm, spike)
    return spikes


def spikes_in(losses, norms=None, sensitivity=1.0, **options):
    return feed(SpikeRule(sensitivity), losses, norms, **options)


@st.composite
def eventful(draw):
    """A run with jumps, lasting shifts and climbs of any size."""
    losses = learning(draw(st.integers(10, 150)), draw(st.integers(0, 99)))
    events = st.tuples(st.floats(-3, 8), st.floats(0.8, 1.3), st.integers(1, 50))
    for jump, growth, length in draw(st.lists(events, max_size=4)):
        losses += [math.exp(jump) * growth**step for step in range(length)] + noisy(draw(st.integers(0, 30)))
    offset = draw(st.sampled_from([0, 0, 1, 5]))
    return [loss - offset for loss in losses]


@pytest.mark.parametrize("step", [20, 30, 200, 3000])
def test_a_bad_batch_is_found_at_its_own_step(step):
    losses = learning(step + 50)
    losses[step] = 2000.0
    ((found, spike),) = spikes_in(losses).items()
    assert (found, spike.shape, spike.measure, spike.value, spike.since) == (step, "sudden", "loss", 2000, step)
    assert min(losses) < spike.usual < spike.highest <= max(losses[:step])


def test_the_gradient_norm_is_named_only_when_the_loss_is_calm():
    norms = [*noisy(200), 500.0]
    assert spikes_in(noisy(201), norms)[200].measure == "gradient_norm"
    assert spikes_in([None] * 201, norms)[200].measure == "gradient_norm"
    assert spikes_in(norms, norms)[200].measure == "loss"


@pytest.mark.parametrize(("settled_for", "growth"), [(60, 1.5), (100, 1.1), (1000, 1.01), (5000, 1.005)])
def test_a_climb_is_found_with_where_it_began(settled_for, growth):
    climb = [growth**step for step in range(int(math.log(100, growth)) + 4)]
    step, spike = next(iter(spikes_in(learning(settled_for) + climb).items()))
    assert (spike.shape, spike.measure) == ("gradual", "loss")
    assert settled_for <= spike.since < step
    assert spike.usual <= spike.highest < spike.value / 2.5


@pytest.mark.parametrize("spread", [0.05, 0.5])
def test_a_climb_that_is_slower_than_the_runs_own_age_is_found_against_its_best_stretch(spread):
    climb = [(1 + step / 200) * noise for step, noise in enumerate(noisy(4000, spread=spread))]
    step, spike = next(iter(spikes_in(learning(400) + climb).items()))
    assert (spike.shape, spike.usual) == ("gradual", pytest.approx(1, rel=0.1))
    assert 400 < spike.since < step < 400 + 200 * 10


def test_a_run_that_climbs_from_its_start_is_found():
    losses = [4 + step**2 / 100 for step in range(200)]
    assert [spike.shape for spike in spikes_in(losses, noisy(200)).values()][:1] == ["gradual"]


def test_a_run_that_blows_up_at_once_is_found_when_the_opening_ends():
    losses, norms = [2.0, *noisy(99, 500)], [1.0, *noisy(99, 30)]
    assert spikes_in(losses, norms) == {19: Spike("gradual", "loss", pytest.approx(500, rel=0.2), 2.0, 2.0, 1)}
    assert not spikes_in(losses, noisy(100)), "With a calm gradient, the first loss was near 0 by chance."
    assert not spikes_in(losses, norms, start=500), "In the middle of a run, the first batch was an easy one."


def settling(count, untrained, settled, rate=0.9, spread=0.2):
    levels = (settled + (untrained - settled) * rate**step for step in range(count))
    return [level * noise for level, noise in zip(levels, noisy(count, spread=spread), strict=True)]


@pytest.mark.parametrize(
    ("before", "loss"),
    [
        (settling(200, 2.3, 0.003), 2.0),
        (settling(70, 2.3, 0.01, rate=0.93), 6.1),
        (settling(2000, 10.8, 3, rate=0.99, spread=0.03), 10.5),
    ],
    ids=["classifier", "young", "language model"],
)
def test_a_jump_back_to_the_untrained_loss_is_a_spike_and_one_part_of_the_way_is_not(before, loss):
    assert {step: each.shape for step, each in spikes_in([*before, loss]).items()} == {len(before): "sudden"}
    assert not spikes_in([*before, before[0] / 2])


def test_a_climb_back_to_the_untrained_loss_is_a_spike_in_batches_of_any_size():
    climb = [min(2.3, 0.05 * 1.2**step) for step in range(60)]
    ((step, spike),) = spikes_in(settling(300, 2.3, 0.05) + climb, rows=1).items()
    assert spike.shape == "gradual" and 315 < spike.since < step < 325


def test_a_hard_example_in_a_small_batch_is_no_spike_and_nor_is_what_follows_an_excused_jump():
    losses = settling(200, 2.3, 0.02) + [2.0] * 30
    assert not spikes_in(losses, rows=4) and list(spikes_in(losses, rows=16)) == [200]


def test_the_steps_in_which_no_spike_can_be_told_are_listed_by_their_reason():
    rule, spots = SpikeRule(), {}
    losses = dict(enumerate(learning(300))) | {100: 900.0} | dict.fromkeys(range(200, 220, 2)) | {600: 1.0}
    for step, loss in losses.items():
        if why := rule.why_blind(step, loss):
            spots.setdefault(why, BlindSpot(why)).add(step, None)
        feed(rule, [loss], start=step)
    assert list(map(str, spots.values())) == [
        "steps 0 to 19 and 600 (too little history)",
        "steps 101 to 108 (just after a spike)",
        "steps 200, 202, 204 and others, 10 in all (the loss was not known)",
    ]


def healthy_series():
    generator = random.Random(0)
    steps = range(1500)

    def with_noise(levels):
        return [level * noise for level, noise in zip(levels, noisy(len(steps)), strict=True)]

    return {
        "constant": [3.0] * 300,
        "zero": [0.0] * 300,
        "zero at first": [0.0] * 100 + noisy(300),
        "negative": [-loss for loss in noisy(500, 100)],
        "around zero": [generator.gauss(0, 1) for _ in steps],
        "drifting through zero": [0.01 + 3 * math.sin(step / 60) for step in steps],
        "heavy tails": [sum(generator.paretovariate(2) for _ in range(8)) for _ in steps],
        "hard examples": learning(30)
        + [6.0 if step % 700 == 699 else 1e-4 * generator.random() ** 4 for step in steps],
        "wobbling after convergence": [max(0.9**step, 10 ** (-8 + 5 * math.sin(step / 20))) for step in steps],
        "tasks in turn": with_noise([100 if step % 7 == 6 else 1 for step in steps]),
        "tasks in blocks": with_noise([100 if step // 50 % 2 else 1 for step in steps]),
        "a task that returns": with_noise([1 if step // 300 % 4 else 100 for step in steps]),
        "a costlier task after one was learnt": [
            1.2 * level * noise
            for level, noise in zip([4] * 10 + [2] * 290 + ([11] * 99 + [2] * 99) * 3, noisy(894, 1, 0.02), strict=True)
        ],
        "sorted lengths": with_noise([5 + step % 300 / 4 for step in steps]),
        "growing values": with_noise([1 + (step / 300) ** 2 for step in steps]),
    }


@pytest.mark.parametrize(("name", "losses"), healthy_series().items(), ids=healthy_series())
def test_healthy_series_raise_nothing(name, losses):
    rows = 1 if name == "hard examples" else 32
    assert not spikes_in(losses, rows=rows)
    assert not spikes_in(losses, [abs(loss) ** 0.5 for loss in losses], rows=rows)


def test_a_negative_loss_can_spike():
    assert list(spikes_in([*[-loss for loss in noisy(200)], 100.0])) == [200]


def test_a_huge_jump_in_a_steady_run_counts_even_below_the_untrained_loss():
    losses = [max(1e6 * 0.8**step, noise) for step, noise in enumerate(noisy(500))]
    assert list(spikes_in([*losses, 1e5])) == [500]


def test_a_skipped_spike_is_found_again_however_often_it_comes():
    assert list(spikes_in(learning(200) + [500.0] * 300 + noisy(50), skip=True)) == list(range(200, 500))


@pytest.mark.parametrize("decay", [0.0, 0.7, 0.95])
def test_an_applied_spike_is_reported_once_and_does_not_hide_the_next(decay):
    episode = [noise + 1000 * decay**step for step, noise in enumerate(noisy(200))]
    losses = learning(200) + episode * 3
    assert list(spikes_in(losses, losses)) == [200, 400, 600]


def test_a_lasting_shift_becomes_the_usual_level():
    spikes = spikes_in([*learning(200), *noisy(1000, 100), 1e4])
    assert list(spikes) == [200, 1200]
    assert spikes[1200].usual == pytest.approx(100, rel=0.1)


def test_a_divergence_that_goes_on_is_reported_only_a_few_times():
    assert 1 <= len(spikes_in(learning(100) + [1.1**step for step in range(200)])) <= 3


def test_a_long_gap_makes_the_history_stale_and_a_short_one_does_not():
    for gap, expected in (50, [250]), (5000, []):
        rule = SpikeRule()
        feed(rule, learning(200))
        assert list(feed(rule, noisy(200, 100), start=200 + gap)) == expected
        assert feed(rule, [1e6], start=400 + gap)


def test_steps_may_repeat():
    rule = SpikeRule()
    for loss in learning(200):
        assert not feed(rule, [loss], start=7)
    assert feed(rule, [500.0], start=7)[7].since == 7


def test_missing_numbers_are_left_out():
    losses = [loss if step % 3 else None for step, loss in enumerate(learning(400))]
    losses[200] = losses[302] = 500.0
    assert list(spikes_in(losses)) == [200, 302]
    assert not spikes_in([None] * 100)


def test_memory_is_bounded():
    rule, losses = SpikeRule(), noisy(5000)
    for start in range(0, 30_000, 5000):
        feed(rule, losses, losses, start)
        assert len(pickle.dumps(rule)) < 8000


@pytest.mark.parametrize("sensitivity", [0.5, 1, 2])
def test_the_sensitivity_divides_the_excess_that_is_needed(sensitivity):
    rule = SpikeRule(7)
    feed(rule, [1.0] * 200)
    rule.set_sensitivity(sensitivity)
    assert not rule.judge(200, 1 + 3.9 / sensitivity, None)
    assert rule.judge(200, 1 + 4.1 / sensitivity, None)


@pytest.mark.parametrize("sensitivity", [0, -1, math.nan])
def test_the_sensitivity_must_be_positive(sensitivity):
    with pytest.raises(ValueError, match="positive"):
        SpikeRule(sensitivity)


@quick
@given(eventful(), st.floats(0.1, 10), st.floats(1, 10))
def test_a_higher_sensitivity_fires_no_later(losses, sensitivity, factor):
    low, high = (min(spikes_in(losses, None, each), default=math.inf) for each in (sensitivity, sensitivity * factor))
    assert high <= low


@quick
@given(eventful(), st.integers(-200, 200))
def test_the_scale_makes_no_difference(losses, power):
    scaled = [loss * 2.0**power for loss in losses]  # A power of 2 adds no rounding.
    assert list(spikes_in(scaled, list(map(abs, scaled)))) == list(spikes_in(losses, list(map(abs, losses))))


@quick
@given(eventful())
def test_judging_teaches_the_rule_nothing(losses):
    rule, spikes = SpikeRule(), {}
    for step, loss in enumerate(losses):
        rule.judge(step, 1e9, 1e9)
        spikes |= feed(rule, [loss], start=step)
    assert spikes == spikes_in(losses)


@quick
@given(
    st.lists(
        st.tuples(
            st.none() | st.floats(allow_nan=False, allow_infinity=False),
            st.none() | st.floats(0, allow_infinity=False),
            st.integers(1, 40),
        ),
        max_size=12,
    )
)
def test_any_finite_numbers_give_silence_or_a_spike_that_makes_sense(stretches):
    losses = [loss for loss, _, length in stretches for _ in range(length)]
    norms = [norm for _, norm, length in stretches for _ in range(length)]
    for step, spike in spikes_in(losses, norms).items():
        assert -math.inf < spike.usual <= spike.highest < spike.value < math.inf
        assert spike.since <= step
