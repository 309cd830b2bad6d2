import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tb_debugger_plugin.agent.health.schedule import Schedule
from tb_debugger_plugin.agent.timeline import MOST_SPANS, TimelineRecorder


@settings(max_examples=30)
@given(st.integers(1, 6000), st.dictionaries(st.integers(0, 6000), st.sampled_from([1e9, -1e9, math.nan, None])))
def test_a_timeline_is_bounded_and_each_span_has_the_extremes_and_the_mean_of_its_updates(length, odd):
    recorder, losses = TimelineRecorder(), [odd.get(step, math.sin(step)) for step in range(length)]
    for step, loss in enumerate(losses):
        recorder.add((step, loss, None, 0.1))
    timeline = recorder.timeline()
    assert len(timeline.spans) <= MOST_SPANS and len(recorder.latest) < 400
    assert [step for each in timeline.spans for step in range(each.first_step, each.last_step + 1)] == [*range(length)]
    assert [each.step for each in timeline.recent] == [*range(length)][-100:]
    for span in timeline.spans:
        known = [each for each in losses[span.first_step : span.last_step + 1] if each is not None and each == each]
        assert span.gradient_norm is None and (span.loss is None) == (not known)
        if known:
            assert (span.loss.low, span.loss.high, losses[span.loss.peak_step]) == (min(known), max(known), max(known))
            assert span.loss.mean == pytest.approx(sum(known) / len(known), abs=1e-3)


def test_the_parts_of_one_step_are_one_update():
    recorder = TimelineRecorder()
    recorder.add((0, 1.0, 3.0, 0.1))
    recorder.add((0, 2.0, 4.0, 0.2))
    assert recorder.latest == [(0, 3.0, 5.0, 0.1)]


def test_background_samples_thin_out_and_hurrying_is_rationed():
    def sampled(hurries):
        schedule, steps = Schedule(), []
        for step in range(3000):
            if schedule.takes(step, is_viewed=False, is_armed=True):
                steps.append(step)
                schedule.sampled(1e6, [])
                if hurries:
                    schedule.hurry(step + 1)
        return steps

    assert sampled(hurries=False) == [0, 1, 2, 3, 8, 16, 32, 64, 128, 256, 512, 1000, 1024, 2000, 2048]
    assert len(sampled(hurries=True)) < 60
