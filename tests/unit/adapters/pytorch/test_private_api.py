"""The parts of PyTorch's private API that the adapter relies on."""

import ast
import inspect
import re
import sys

import pytest
import torch

from tb_debugger_plugin.adapters.pytorch import private, private_names

# These are in modules that take long to import, and raise when a program first uses them, or they may be missing.
CHECKED_LATER = {"_TorchDynamoContext", "_forward", "_higher_order_ops", "_get_fsdp_state", "_is_root", "_local_tensor"}
CHECKED_LATER |= {"_flat_param", "_initialize_stage", "_initialize_stages", "_top_saved_tensors_default_hooks"}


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


def test_every_private_name_is_looked_up_as_the_adapter_loads():
    module = ast.parse(inspect.getsource(private))
    functions = [each for each in module.body if isinstance(each, ast.FunctionDef | ast.ClassDef)]
    at_load = inspect.getsource(private_names) + " ".join(ast.unparse(x) for x in module.body if x not in functions)
    used = {
        word for each in functions for word in re.findall(r"(?<!self)[.'](_[a-zA-Z]\w*[^_\W])\b", ast.unparse(each))
    }
    assert used - set(private.unobserved.__slots__) - set(re.findall(r"\w+", at_load)) == CHECKED_LATER


@pytest.mark.parametrize("name", ["_send_idx", "_rcvd_idx", "_in_order"])
def test_a_loaders_renamed_counter_is_met_before_it_could_name_the_wrong_example(monkeypatch, name):
    private_names.check()
    kind = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    for method in filter(inspect.isfunction, vars(kind).values()):
        names = tuple(f"{each}_moved" if each == name else each for each in method.__code__.co_names)
        monkeypatch.setattr(method, "__code__", method.__code__.replace(co_names=names))
    with pytest.raises(AttributeError, match=name):
        private_names.check()
