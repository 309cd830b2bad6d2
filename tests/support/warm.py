"""Processes forked from an interpreter that has imported a framework or TensorBoard, which saves seconds in each test.

Each can import only its own of PyTorch, TensorFlow and JAX.
"""

import atexit
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys

from .harness import BIN, ENVIRONMENT, ROOT

_SERVER_MODULES = ["tensorboard.main", "tb_debugger_plugin.plugin", "tb_debugger_plugin.hosting.wiring"]
_QUICK_COMPILING = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}  # The tests' models are tiny, so compiling is their cost.
FRAMEWORKS = {
    "tensorflow": ("tensorflow", ["tensorflow", "keras"]),
    "torch": ("torch", ["torch", "torch._dynamo"]),
    "keras-torch": ("torch", ["torch", "torch._dynamo", "keras"]),
    "jax": ("jax", ["jax", "optax", "flax.linen", "flax.nnx", "equinox", "keras"]),
    "tensorboard": ("", _SERVER_MODULES),
}


class WarmInterpreter:
    def __init__(self, framework, path):
        self._path = str(path)
        env = {**os.environ, **ENVIRONMENT, "KERAS_BACKEND": FRAMEWORKS[framework][0]}
        env |= _QUICK_COMPILING if framework == "jax" else {}
        command = [sys.executable, "-m", __name__, framework, self._path]
        self._server = subprocess.Popen(
            command, env=env, cwd=ROOT / "tests", stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        assert self._server.stdout.readline() == b"ready\n"

    def popen(self, args, env, cwd, **_):
        return Forked(self._path, args, env, cwd)

    def stop(self):
        self._server.kill()
        self._server.communicate()


class Forked:
    """The part of `subprocess.Popen` that the tests use."""

    def __init__(self, path, args, env, cwd):
        self.args, self._status = args, None
        (child_in, stdin), (stdout, child_out), (stderr, child_err) = os.pipe(), os.pipe(), os.pipe()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.connect(path)
        socket.send_fds(self._socket, [json.dumps([args, env, str(cwd)]).encode()], [child_in, child_out, child_err])
        for descriptor in (child_in, child_out, child_err):
            os.close(descriptor)
        self.stdin = os.fdopen(stdin, "w")
        self.stdout, self.stderr = (os.fdopen(each, errors="replace") for each in (stdout, stderr))
        self.pid = int(self._socket.recv(100))

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=None):
        if self._status is None:
            self._socket.settimeout(timeout)
            self._status = int(self._socket.recv(100))
            self._socket.close()
        return self._status


def serve(framework, path):
    """Returns only in a forked child, with its command."""
    backend, modules = FRAMEWORKS[framework]
    hidden = {"tensorflow", "torch", "jax"} - {backend}
    sys.meta_path[:] = [Hiding(hidden, finder) for finder in sys.meta_path]
    for module in modules:
        importlib.import_module(module)
    if framework == "tensorboard":
        compress_assets_once()
    else:
        importlib.import_module("tb_debugger_plugin.cli")
    gc.freeze()  # Or each child would copy every page as its collector looks at them.
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(path)
    listener.listen()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print("ready", flush=True)
    while True:
        connection, _ = listener.accept()
        message, descriptors, *_ = socket.recv_fds(connection, 1 << 20, 3)
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if not (child := os.fork()):
                os.setsid()
                connection.send(b"%d" % os.getpid())
                for number, descriptor in enumerate(descriptors):
                    os.dup2(descriptor, number)
                return json.loads(message)
            for descriptor in descriptors:
                os.close(descriptor)
            connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
        connection.close()


def compress_assets_once():
    """TensorBoard spends most of its start on compressing its own web files, which are the same for every test."""
    from tensorboard import assets
    from tensorboard.plugins.core.core_plugin import CorePlugin

    shared = CorePlugin.__new__(CorePlugin)
    shared._assets_zip_provider = assets.get_default_assets_zip_provider()
    apps = shared.get_resource_apps()

    def get_resource_apps(plugin):
        vars(shared).update(vars(plugin))
        return apps

    CorePlugin.get_resource_apps = get_resource_apps


class Hiding:
    def __init__(self, names, finder):
        self._names, self._finder = names, finder

    def find_spec(self, name, path, target=None):
        return None if name in self._names else self._finder.find_spec(name, path, target)

    def __getattr__(self, attribute):
        return getattr(self._finder, attribute)


def run(command):
    if command[1:2] == ["-c"]:
        sys.argv = ["-c", *command[3:]]
        return exec(command[2], {})
    from tb_debugger_plugin import cli
    from tb_debugger_plugin.launch import script as launcher

    if command[0] == "tb-debugger":
        sys.argv = [str(BIN / command[0]), *command[1:]]
        return cli.main()
    script = launcher.Script(command[0], False, command[1:])
    script.prepare()
    return script.run()


if __name__ == "__main__":
    command, env, cwd = serve(*sys.argv[1:])
    os.chdir(cwd)
    os.environ.update(env)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    status = run(command)
    atexit._run_exitfuncs()
    os._exit(status or 0)  # Taking a framework's modules apart takes longer than most tests.
