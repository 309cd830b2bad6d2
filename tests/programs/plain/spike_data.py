"""The data of each framework's `spike_regression.py`: 120 batches of 16 rows, with one trouble.

- `bad_label`, `mild_label`: row 5 of step 100 has the label 999, or 99.
- `two_bad_labels`: rows 9 and 14 of step 100 have 500 and 999.
- `batch_left_out`: the batch of step 100 is missing, and nothing is wrong.
- `nan_label`: a label of step 2 is NaN.
- `steep`: the labels have a second column for a sine's frequency, which is 0 but in row 5 of step 100.
- `rate_jump`: the learning rate is 40 in step 99.
- `new_labels`: from step 100 on, every label is 20 higher.
- `none`: nothing.
"""

import numpy as np

_LABELS = {
    "bad_label": {1605: 999},
    "mild_label": {1605: 99},
    "two_bad_labels": {1609: 500, 1614: 999},
    "nan_label": {40: np.nan},
}


def data(trouble):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(16 * 120, 6)).astype("float32")
    y = (x[:, :1] + 0.3 * rng.normal(size=(len(x), 1))).astype("float32")
    if trouble == "batch_left_out":
        x, y = (np.delete(each, np.s_[1600:1616], 0) for each in (x, y))
    elif trouble == "steep":
        y = np.hstack([y, 0 * y])
        y[1605, 1] = 1e6
    elif trouble == "new_labels":
        y[1600:] += 20
    elif trouble not in ("rate_jump", "none"):
        for index, label in _LABELS[trouble].items():
            y[index] = label
    return x, y


def rate_at(step, trouble):
    return 40.0 if trouble == "rate_jump" and step == 99 else 0.02
