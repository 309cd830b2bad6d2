import json

import pytest
from support.harness import PROGRAMS

BROKEN = {
    "no_causal_mask": "sees_future",
    "same_padding": "sees_future",
    "reshaped": "sees_future",
    "softmax_over_rows": "mixes_examples",
    "eager_softmax": "mixes_examples",
    "mask_dropped": "sees_padding",
    "mask_ignored": "sees_padding",
    "always_dropping": "random_in_eval",
}
# Beside `random_in_eval`, each has to pass the experiment that it might fool.
HEALTHY = {
    "causal": "sees_future",
    "masked_lstm": "sees_padding",
    "sampling": "mixes_examples",
    "square": "mixes_examples",
}
# The rest of Keras on PyTorch is the same as any other model's.
ON_TORCH = ["no_causal_mask", "mask_dropped", "always_dropping", "square"]


@pytest.mark.parametrize(("backend", "names"), [("tensorflow", [*BROKEN, *HEALTHY]), ("keras-torch", ON_TORCH)])
def test_keras_leaks_are_named_at_the_lines_that_wired_them(warm, backend, names):
    process = warm(backend, "tb-debugger", "check", PROGRAMS / "keras" / "leaks.py", *names)
    jobs = list(map(json.loads, process.finish().splitlines()))
    assert [each["job"] for each in jobs if each["is_unharmed"]] == names
    for name, job in zip(names, jobs, strict=True):
        if name in HEALTHY:
            assert (job["findings"], job[HEALTHY[name]][0], job["random_in_eval"][0]) == ([], "passed", "passed"), name
        else:
            [finding] = job["findings"]
            assert finding["rule"] == BROKEN[name], name
            assert name in finding["source"].partition("# origin of ")[2].split(", ")
