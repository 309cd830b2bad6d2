"""Every accelerator's generator, graphs and autocast are found. A generator on the CPU stands in for the device's."""

import pytest
import torch

from tb_debugger_plugin.adapters.pytorch import accelerators, private
from tb_debugger_plugin.adapters.pytorch.generators import Generators, restore_generators
from tb_debugger_plugin.adapters.pytorch.recording.context import autocast_dtypes


def pretend(monkeypatch, device):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(device))


@pytest.fixture(params=["mps", "xpu"])
def generator(request, monkeypatch):
    pretend(monkeypatch, request.param)
    generator = torch.Generator()
    if request.param == "xpu":
        monkeypatch.setattr(torch.xpu, "default_generators", (generator,))
    else:
        monkeypatch.setattr(torch.mps, "_default_mps_generator", generator)
        monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    return generator


def test_a_devices_generator_is_restored(generator):
    noted = Generators(with_host=False)
    first = torch.rand(2, generator=generator)
    assert noted.have_moved()
    noted.restore()
    assert torch.equal(torch.rand(2, generator=generator), first)


@pytest.mark.parametrize("generator", ["mps"], indirect=True)
def test_a_saved_stop_has_it_under_the_name_of_a_tensors_device(generator):
    arrays = Generators(with_host=False).as_arrays()
    first = torch.rand(2, generator=generator)
    restore_generators(arrays)
    assert "generator.torch.mps:0" in arrays
    assert torch.equal(torch.rand(2, generator=generator), first)


@pytest.mark.parametrize("device", ["cuda", "xpu", "mtia"])
def test_no_device_is_initialized_for_its_generator(monkeypatch, device):
    pretend(monkeypatch, device)
    monkeypatch.setattr(torch.get_device_module(device), "_lazy_init", lambda: pytest.fail("it was initialized"))
    assert accelerators.default_generators()[0] is torch.default_generator


def test_every_class_of_graph_is_found():
    homes = {"CUDAGraph": torch.cuda, "XPUGraph": torch.xpu, "MTIAGraph": torch.mtia, "Graph": torch.accelerator}
    assert accelerators.graph_classes() == {getattr(home, name) for name, home in homes.items() if hasattr(home, name)}


@pytest.mark.parametrize("device", ["cuda", "mps", "xpu", "mtia"])
def test_autocast_is_seen_on_the_device(monkeypatch, device):
    pretend(monkeypatch, device)
    is_on = private.autocast_test(torch.device(device))
    assert not is_on()
    torch.set_autocast_enabled(device, True)
    try:
        assert is_on()
        assert list(autocast_dtypes()) == [device]
    finally:
        torch.set_autocast_enabled(device, False)
