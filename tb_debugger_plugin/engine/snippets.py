"""The ways to start, as the tab's empty state shows them. A test runs each one."""

from .shapes import Snippet


def snippets_for(address: str | None) -> tuple[Snippet, ...]:
    if address is None:
        command = "tensorboard --logdir logs --debugger_port 6064"
        return (Snippet("Restart TensorBoard with the debugger's port open", "shell", command),)
    return (
        Snippet("Launch an unchanged script", "shell", f"tb-debugger run --address {address} train.py"),
        Snippet(
            "Or attach from Keras, TensorFlow 2, PyTorch or JAX",
            "python",
            f'import tb_debugger_plugin as tbdbg\n\ntbdbg.attach("{address}")',
        ),
        Snippet(
            "Or wrap a TensorFlow 1 session",
            "python",
            "from tensorflow.python import debug as tf_debug\n\n"
            f'session = tf_debug.TensorBoardDebugWrapperSession(session, "{address}")',
        ),
    )
