"""Arrays for the tab's tree and viewer to show. The argument names the function to run."""

import sys

import numpy as np

import tb_debugger_plugin as tbdbg


def stop_with(**arrays):
    for name, array in arrays.items():
        tbdbg.watch(name, array)
    tbdbg.breakpoint()


def cube():
    stop_with(cube=np.arange(24).reshape(2, 3, 4))


def pictures():
    stop_with(
        halves=np.repeat([[0.0, 1.0]], 20, axis=0).repeat(20, axis=1),
        photo=np.tile(np.uint8([200, 100, 50]), (6, 7, 1)),
    )


def one_nan_among_millions():
    large = np.ones((4000, 3000), "float32")
    large[3210, 1234] = np.nan
    large[17, 2999] = 7.25
    stop_with(large=large)


def millions_in_a_row():
    stop_with(long=np.arange(3_000_000, dtype="int8"))


def every_kind_of_element():
    stop_with(
        nothing=np.zeros((0, 3)),
        wide=np.int64([2**62 + 1]),
        flags=np.array([True]),
        waves=np.complex64([1 - 2j]),
        half=np.float16(0.5),
        words=np.array(["naïve"]),
    )


def long_names():
    for part in ("weight", "bias"):
        tbdbg.watch(f"encoder.transformer_layer_11.multi_head_self_attention.output_projection.{part}", np.ones(2))
    stop_with(head=np.ones(2))


def ramp():
    for step in range(50):
        tbdbg.watch("ramp", np.array([step, 100.0, 200.0]))
        tbdbg.step()


def close_values_in_one_step():
    for count in range(3):
        stop_with(close=1.1 + 1e-5 * (np.array([[0.0, 1.0], [0.0, 1.0]]) + count))


def shrinking():
    for step, size in enumerate([3, 3, 3, 1]):
        tbdbg.watch("x", np.array([-50.0, 50.0, 7 + step])[:size])
        tbdbg.step()
    tbdbg.step()


def markup():
    tbdbg.watch("<img src=x onerror=alert(1)>", np.array(["<img src=x onerror=alert(1)>"]))
    tbdbg.breakpoint()
    raise ValueError("<img src=x onerror=alert(1)>")


globals()[sys.argv[1]]()
