"""Several TensorFlow devices out of one CPU. Each function must come before the program's first op."""

import tensorflow as tf


def two_cpus():
    """Split the CPU into two devices, and return their names."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    return ["CPU:0", "CPU:1"]


def stand_in_for_an_accelerator():
    """Run everything on the second of two CPUs, which the debugger takes for an accelerator."""
    from tb_debugger_plugin.adapters.tensorflow import devices

    _, second = two_cpus()
    devices.is_accelerator = lambda device: device.endswith(second)
    tf.device(second).__enter__()
