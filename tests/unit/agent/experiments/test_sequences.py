from types import SimpleNamespace

import numpy as np
import pytest

from tb_debugger_plugin.agent.experiments import sequences
from tb_debugger_plugin.agent.experiments.dataflow import Tensor

TEXT = np.random.default_rng(0).integers(2, 30, (4, 11))
IDS, NEXT = TEXT[:, :-1], TEXT[:, 1:]
REAL = np.arange(10) < np.array([[10], [4], [7], [9]])


def trials_of(given, to_loss=(), to_model=(), unused=()):
    real = {}

    def tensors(arrays):
        made = {Tensor(each.shape, each.dtype.name, True, False): each for each in arrays}
        real.update(made)
        return list(made)

    flow = SimpleNamespace(entries=[(None, *tensors([given]))], labels=tensors(to_loss), of_models=tensors(to_model))
    flow.idle_masks = []
    return SimpleNamespace(flow=flow, real=real, rows=[given, *to_loss, *to_model, *unused])


@pytest.mark.parametrize(
    ("given", "labels", "axis"),
    [
        (IDS, NEXT, 1),
        (IDS, NEXT.ravel(), 1),
        (TEXT, NEXT, 1),
        (IDS.T, NEXT.T.ravel(), 0),
        (IDS.T, NEXT, 0),
        (IDS[..., None], np.eye(30)[NEXT], 1),
        (np.stack([IDS, 0 * IDS], -1), NEXT, 1),
        (np.eye(30)[IDS], NEXT, 1),
        (IDS * REAL, np.where(REAL, NEXT, -100), 1),
        (np.sin(IDS)[:, None], np.sin(NEXT)[:, None], 2),
        (IDS, IDS, None),
        (IDS % 2, 1 - IDS % 2, None),
        (IDS * REAL, IDS * REAL, None),
        (IDS, np.roll(IDS, 2, 1), None),
        (IDS % 2, IDS % 3 % 2, None),
        (np.ones_like(IDS), np.ones_like(IDS), None),
    ],
)
def test_a_model_predicts_the_next_position_only_if_its_labels_say_so(given, labels, axis):
    found = sequences.predicted(trials_of(given, [labels]))
    assert (found and found[0].axis) == axis


@pytest.mark.parametrize("mask", [REAL, ~REAL, np.where(REAL, 0, -np.inf)[:, None, None], REAL.T, REAL.sum(1)])
@pytest.mark.parametrize("use", ["to_model", "unused"])
def test_padding_is_read_from_a_mask_of_either_polarity_or_from_lengths(mask, use):
    [(text, padding)] = sequences.padded(trials_of(IDS * REAL, **{use: [mask]}))
    assert text.axis == 1 and (padding == ~REAL).all()
    edited = text.edit(padding, ~padding).entry[2]
    assert (edited[REAL] == IDS[REAL]).all() and edited.all()


def test_a_mask_of_the_loss_or_of_a_second_sentence_marks_no_padding():
    assert not sequences.padded(trials_of(IDS * REAL, to_loss=[REAL]))
    assert not sequences.padded(trials_of(IDS, unused=[REAL]))
    assert not sequences.padded(trials_of(IDS, to_model=[REAL & (np.arange(10) < 8)]))


def test_a_mask_that_the_model_uses_marks_padding_whatever_stands_there():
    [(_, padding)] = sequences.padded(trials_of(IDS, to_model=[REAL]))
    assert (padding == ~REAL).all()
