import weakref

import pytest

from tb_debugger_plugin.adapters.common.identity import IdentityMap
from tb_debugger_plugin.agent.spill import Spill
from tb_debugger_plugin.tensors.limits import MIB

pytestmark = pytest.mark.xdist_group("jax")


def test_the_oldest_value_goes_to_disk_and_comes_back_with_its_origin(jax, tmp_path):
    from tb_debugger_plugin.adapters.jax.origins.live_values import LiveValues

    origins = IdentityMap()
    live = LiveValues({}, Spill(lambda: tmp_path), 12 * MIB, origins)
    for name, number in ("old", 1.0), ("new", 2.0):
        live[name] = jax.numpy.full(2 * MIB, number, "float32")
        origins[live[name]] = name
    old, new = weakref.ref(live["old"]), weakref.ref(live["new"])
    live.make_room()
    assert old() is None and new() is live["new"]
    assert (live["old"][-1], origins.get(live["old"])) == (1, "old")
