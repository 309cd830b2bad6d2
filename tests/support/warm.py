"""Processes forked from a warm interpreter: one that has imported a framework or TensorBoard, which takes seconds.

Each interpreter starts when a test first asks for it, and serves all of pytest's workers. It can import only its own of
PyTorch, TensorFlow and JAX. What it holds was imported before the debugger attached, so a test of the other order needs
a fresh process. Only the command `python SCRIPT` ends as Python does: the others leave after their exit handlers.
"""

import atexit
import contextlib
import ctypes
import fcntl
import gc
import importlib
import importlib.metadata
import json
import os
import runpy
import selectors
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from .harness import BIN, ENVIRONMENT, ROOT


@dataclass(frozen=True)
class Interpreter:
    """The modules that a warm interpreter imports, on top of those of the `parent` that it is forked from."""

    backend: str
    modules: tuple[str, ...]
    parent: str | None = None


_COMMAND = "tb_debugger_plugin.cli"
_TRANSFORMERS = [f"transformers.models.{each}.modeling_{each}" for each in ("gpt2", "bert", "llama", "t5", "vit")]
_COMPILER = (
    "torch._functorch.aot_autograd",
    "torch._inductor.debug",
    "torch._inductor.pattern_matcher",
    "torch.distributed.tensor.experimental",
)
_SERVER = "plugin", "hosting.wiring", "engine.service", "web.tab", "web.classic", "web.pills"
_LATE = "grpc", "psutil", "ml_dtypes"  # The debugger imports these when it first needs them.
INTERPRETERS = {
    "tensorflow": Interpreter("tensorflow", ("tensorflow", "keras", _COMMAND)),
    "torch": Interpreter("torch", ("torch", "torch._dynamo", _COMMAND)),
    "torch-compiled": Interpreter("torch", _COMPILER, "torch"),
    "torch-trainers": Interpreter("torch", ("lightning", "transformers.trainer", *_TRANSFORMERS), "torch"),
    "torch-deepspeed": Interpreter("torch", ("deepspeed",), "torch"),
    "keras-torch": Interpreter("torch", ("keras",), "torch"),
    "jax": Interpreter("jax", ("jax", "optax", "flax.linen", "flax.nnx", "equinox", "keras", _COMMAND)),
    "tensorboard": Interpreter("", ("tensorboard.main", *_LATE, *(f"tb_debugger_plugin.{each}" for each in _SERVER))),
}
# Only `tb-debugger` gets an interpreter with the adapter, so that a plain run has met nothing of it.
_ADAPTERS = {"tensorflow": "tensorflow", "torch": "pytorch", "jax": "jax"}
_WITH_ADAPTERS = {
    f"{name}+adapter": Interpreter(each.backend, (f"tb_debugger_plugin.adapters.{package}.adapter", *_LATE), name)
    for name, each in INTERPRETERS.items()
    if (package := _ADAPTERS.get(each.backend))
}
_ALL = INTERPRETERS | _WITH_ADAPTERS
# The tests' models are tiny, so making machine code for them is their cost. XLA aborts at a flag that it does not know.
_IN_ONE_PIECE = "--xla_cpu_parallel_codegen_split_count=1"
_WITHOUT_MLIR = "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"
# Each has the distribution that XLA comes with, the last release of that which is known to take the flags, and those.
_QUICK_COMPILING = {
    "tensorflow": ("tensorflow", (2, 22), f"{_IN_ONE_PIECE} {_WITHOUT_MLIR} --xla_backend_optimization_level=0"),
    "jax": ("jaxlib", (0, 10), f"{_IN_ONE_PIECE} --xla_cpu_use_fusion_emitters=false"),
}
_MAY_FAIL = {"flax.nnx"}  # It uses JAX's private names, so the newest JAX may have no release of it that works.
_HIDDEN = {"tensorflow", "torch", "jax", "deepspeed"}  # Accelerate would spend seconds on importing the last.
_SERVE = "serve"  # The command that makes a forked process a warm interpreter in its turn.


class WarmInterpreters:
    """The warm interpreters of one run of pytest. They listen in `folder`, and end when it or `owner` is gone."""

    def __init__(self, folder, owner):
        self._folder = Path(folder)
        self._owner = owner

    def popen(self, name):
        """Return a stand-in for `subprocess.Popen` that forks from the named interpreter."""

        def fork(args, env, cwd, stderr=subprocess.PIPE, **_):
            path = self._socket_of(f"{name}+adapter" if args[0] == "tb-debugger" else name)
            return Forked(path, args, env, cwd, stderr)

        return fork

    def failed_imports(self, name):
        """Return the error of each module that the named interpreter could not import."""
        return json.loads(Path(f"{self._socket_of(name)}.failed").read_text())

    def _socket_of(self, name):
        path = self._folder / name
        with open(f"{path}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                self._start(name, path)
        return str(path)

    def _start(self, name, path):
        interpreter = _ALL[name]
        command = [_SERVE, name, str(path), str(self._owner)]
        if interpreter.parent:
            server = Forked(self._socket_of(interpreter.parent), command, {}, ROOT / "tests")
        else:
            server = subprocess.Popen(
                [sys.executable, "-m", __name__, *command],
                env={**os.environ, **ENVIRONMENT, **self._environment(interpreter.backend)},
                cwd=ROOT / "tests",
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
        with server.stdin, server.stdout, server.stderr:
            assert server.stdout.readline() == "ready\n", Path(f"{path}.log").read_text()

    def _environment(self, backend):
        environment = {"KERAS_BACKEND": backend, "DS_ACCELERATOR": "cpu"}
        if backend in _QUICK_COMPILING:
            distribution, last, flags = _QUICK_COMPILING[backend]
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                if tuple(map(int, importlib.metadata.version(distribution).split(".")[:2])) <= last:
                    environment["XLA_FLAGS"] = flags
        if backend == "jax":
            environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
            environment["JAX_COMPILATION_CACHE_DIR"] = str(self._folder / "compiled")
            environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        return environment


class Forked:
    """The part of `subprocess.Popen` that the tests use."""

    def __init__(self, path, args, env, cwd, errors_to=subprocess.PIPE):
        self.args = args
        self._status = None
        (child_in, stdin), (stdout, child_out), (stderr, child_err) = os.pipe(), os.pipe(), os.pipe()
        if errors_to != subprocess.PIPE:
            os.dup2(errors_to, child_err, inheritable=False)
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


def warm_up(name):
    """Import the interpreter's modules, and return the errors of those that may fail and did."""
    failed = {}
    interpreter = _ALL[name]
    if not interpreter.parent:
        sys.meta_path[:] = [Hiding(_HIDDEN, finder) for finder in sys.meta_path]
    _HIDDEN.difference_update([interpreter.backend, *interpreter.modules])
    gc.disable()  # Importing leaves little garbage, and much to look through.
    for module in interpreter.modules:
        try:
            importlib.import_module(module)
        except (ImportError, AttributeError) as error:
            if module not in _MAY_FAIL:
                raise
            failed[module] = str(error)
    if name == "tensorboard":
        compress_assets_once()
    if name == "tensorflow":
        register_xla_kernels()
    gc.freeze()  # Or each child would copy every page as its collector looks at them.
    gc.enable()
    return failed


def serve(name, path, owner):
    """Fork a child for each caller, and tell the caller how it ended. Return only in a child, with its command."""
    with open(f"{path}.log", "w") as log:
        os.dup2(log.fileno(), 2)
    Path(f"{path}.failed").write_text(json.dumps(warm_up(name)))
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(path)
    listener.listen()
    endings, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    selector = selectors.PollSelector()
    for each in (listener, endings):
        selector.register(each, selectors.EVENT_READ)
    callers = {}
    interpreters = set()  # These children end by themselves, after their own.
    print("ready", flush=True)
    while os.path.exists(path) and is_running(int(owner)):
        ready = [key.fileobj for key, _ in selector.select(timeout=1)]
        if endings in ready:
            endings.recv(1 << 12)
            report_endings(callers)
        if listener not in ready:
            continue
        caller, _ = listener.accept()
        message, descriptors, *_ = socket.recv_fds(caller, 1 << 20, 3)
        command, env, cwd = json.loads(message)
        if child := os.fork():
            callers[child] = caller
            if command[0] == _SERVE:
                interpreters.add(child)
            for descriptor in descriptors:
                os.close(descriptor)
            continue
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setsid()
        caller.send(b"%d" % os.getpid())
        for each in (listener, endings, wake, caller, *callers.values()):
            each.close()
        return take_over(descriptors, command, env, cwd)
    for child in callers.keys() - interpreters:  # Only a pytest that was killed leaves any.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)
    os._exit(0)


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def report_endings(callers):
    for child in list(callers):
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            with callers.pop(child) as caller, contextlib.suppress(OSError):  # The caller may have stopped listening.
                caller.send(b"%d" % os.waitstatus_to_exitcode(status))


def take_over(streams, command, env, cwd):
    """Give this process the caller's streams, environment and directory, and return its command."""
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(cwd)
    if "XLA_FLAGS" in env:
        env["XLA_FLAGS"] = f"{os.getenv('XLA_FLAGS', '')} {env['XLA_FLAGS']}".strip()
    os.environ.update(env)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return command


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


def register_xla_kernels():
    """TensorFlow does this at its first op, which cannot be run ahead of a fork because it starts threads."""
    path = Path(sys.modules["tensorflow"].__file__).with_name("libtensorflow_cc.so.2")
    with contextlib.suppress(OSError, AttributeError):  # With another build, each child does it for itself.
        ctypes.CDLL(str(path))._ZN10tensorflow13XlaOpRegistry26RegisterCompilationKernelsEv()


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


def run_as_python(path, *arguments):
    """Run a script, and leave its exception, its buffered output and its exit to the interpreter."""
    sys.argv = [path, *arguments]
    sys.path[0] = os.path.dirname(path)
    if not os.getenv("PYTHONUNBUFFERED"):
        sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
        sys.stderr = sys.__stderr__ = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    if "triton" in sys.modules:
        gc.unfreeze()  # Or it would list its frozen objects as leaks on stderr, at exit.
    runpy.run_path(path, run_name="__main__")
    sys.exit()


if __name__ == "__main__":
    command = sys.argv[1:]
    while command[0] == _SERVE:
        command = serve(*command[1:])
    if command[0] == "python" and command[1] != "-c":
        run_as_python(*command[1:])
    try:
        status = run(command)
    except SystemExit as ending:
        if not isinstance(status := ending.code, int | None):
            raise
    atexit._run_exitfuncs()
    os._exit(status or 0)  # Taking a framework's modules apart takes longer than most tests.
