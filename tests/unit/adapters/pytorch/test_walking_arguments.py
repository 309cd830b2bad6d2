from collections import UserDict
from collections.abc import Mapping

import pytest

pytestmark = pytest.mark.xdist_group("torch")


class ClosedArchive(Mapping):
    def __getitem__(self, key):
        raise OSError("the file is closed")

    def __iter__(self):
        return iter(["images"])

    def __len__(self):
        return 1


def test_a_healthy_step_opens_no_mapping_that_may_read_a_file():
    import torch

    from tb_debugger_plugin.adapters.pytorch.recording.batches import named_tensors
    from tb_debugger_plugin.adapters.pytorch.values import tensors_in

    ids = torch.ones(2)
    assert list(tensors_in([{"ids": ids, "source": ClosedArchive()}])) == [ids]
    assert named_tensors(UserDict(ids=ids, source=ClosedArchive())) == {"loaded.ids": ids}
    assert named_tensors(ClosedArchive()) == {}
    assert named_tensors(ids) == {"loaded": ids}
