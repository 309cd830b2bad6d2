"""The parts of PyTorch's private API that the adapter relies on."""

import sys

import torch

from tb_debugger_plugin.adapters.pytorch import private


def test_asking_whether_code_is_being_compiled_drops_no_reference():
    before = sys.getrefcount(None)
    assert not any(private.is_being_compiled() for _ in range(1000))
    assert sys.getrefcount(None) > before - 500


def test_the_private_api_is_where_the_adapter_expects_it():
    x = torch.ones(2, requires_grad=True)
    y = x.sqrt()
    assert private.sequence_number(y.grad_fn) == private.next_sequence_number() - 1
    assert private.storage_key(y[1:]) == private.storage_key(y) != private.storage_key(x)
    assert private.viewed(y[1:]) is y
    seen = []
    y.register_hook(lambda _: seen.append((private.in_backward(), private.running_node())))
    y.sum().backward()
    assert seen == [(True, y.grad_fn)]
    assert not (private.in_backward() or private.is_transformed() or private.has_own_dispatch(torch.nn.Parameter))
    assert private.version(torch.ones(1).add_(1)) == 1
    assert private.schema_of(torch.ops.aten.add_.Tensor).name == "aten::add_"
    assert isinstance(iter(torch.utils.data.DataLoader([1])), private.LoaderIterator)
