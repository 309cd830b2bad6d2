"""The count of updates that a running Hugging Face or Lightning trainer, or an optimizer, keeps itself."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

# Each entry has the end of a trainer's file name, its entry points, and how to read its step.
_TRAINERS: list[tuple[str, tuple[str, ...], Callable[[Any], Any]]] = [
    ("transformers/trainer.py", ("train", "evaluate", "predict"), lambda trainer: trainer.state.global_step),
    ("trainer/trainer.py", ("fit", "validate", "test", "predict"), lambda trainer: trainer.global_step),
]


def trainer_step() -> int | None:
    """Return the running trainer's count, or None outside one."""
    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        for file, functions, read in _TRAINERS:
            if code.co_name in functions and code.co_filename.replace("\\", "/").endswith(file):
                trainer = frame.f_locals.get("self")
                if hasattr(trainer, "global_step") or hasattr(getattr(trainer, "state", None), "global_step"):
                    return int(read(trainer))
        frame = frame.f_back
    return None


def optimizer_step(optimizer: Any) -> int | None:
    """Return the count of Adam or a relative. Each weight has its own and a seldom used one lags, so read a few."""
    counts = [slots.get("step") for slots in list(optimizer.state.values()) if isinstance(slots, dict)]
    tensors = [count for count in counts if isinstance(count, torch.Tensor) and count.numel() == 1]
    sample = [*tensors[:2], *tensors[-2:]] or [count for count in counts if isinstance(count, int)]
    return max(map(int, sample), default=None)
