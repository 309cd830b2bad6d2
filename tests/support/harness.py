"""A real TensorBoard and real training programs, driven as the tab and as scripts drive them."""

import contextlib
import itertools
import json
import os
import queue
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import msgspec

from tb_debugger_plugin.tensors.packing import unpack
from tb_debugger_plugin.tensors.queries import Answer

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "tests" / "programs"
BIN = Path(sys.executable).parent
PATIENCE = int(os.getenv("TEST_PATIENCE_SECONDS", "120"))
ENVIRONMENT = {"TF_CPP_MIN_LOG_LEVEL": "2", "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}

# The system gives outgoing connections the ports from 32768 up. Each worker has a share of those below, and begins at
# a place that differs between runs.
_WORKER = int(os.getenv("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_FIRST_PORT, _LAST_PORT = map(int, os.getenv("TEST_PORTS", "12000-29000").split("-"))
_OWN_PORTS = range(_FIRST_PORT + _WORKER, _LAST_PORT, int(os.getenv("PYTEST_XDIST_WORKER_COUNT", "1")))
_PORTS = itertools.islice(itertools.cycle(_OWN_PORTS), os.getpid() * 97 % len(_OWN_PORTS), None)
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# TensorBoard imports TensorFlow if it can, which takes seconds. The plugin must not need either framework.
_WITHOUT_FRAMEWORKS = (
    "import sys; sys.modules.update(tensorflow=None, torch=None, keras=None{more}); "
    "from tensorboard.main import run_main; run_main()"
)


def free_port():
    """It stays free until it is used, since neither the system nor another of pytest's workers hands it out."""
    for port in itertools.islice(_PORTS, len(_OWN_PORTS)):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError(f"every port of {_OWN_PORTS} is in use")


def eventually(read, what="the condition", seconds=PATIENCE):
    """The first true result of `read`, for things that announce no event."""
    deadline = time.monotonic() + seconds
    while not (result := read()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.03)
    return result


class Process:
    """A child process whose output can be waited for line by line."""

    def __init__(self, command, env=None, cwd=None, popen=subprocess.Popen):
        self.popen = popen(
            list(map(str, command)),
            env={**os.environ, **ENVIRONMENT, **(env or {})},
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self.expects_debugger_to_fail = False
        self._text = {"stdout": [], "stderr": []}
        self._lines = queue.Queue()
        self._readers = [threading.Thread(target=self._read, args=[name], daemon=True) for name in self._text]
        for reader in self._readers:
            reader.start()

    def _read(self, name):
        for line in getattr(self.popen, name):
            self._text[name].append(line)
            self._lines.put(line)
        self._lines.put(None)

    @property
    def stdout(self):
        return "".join(self._text["stdout"])

    @property
    def stderr(self):
        return "".join(self._text["stderr"])

    def wait_for(self, text):
        """The next line, on either stream, that holds the text."""
        for _ in self._readers:
            while (line := self._lines.get(timeout=PATIENCE)) is not None:
                if text in line:
                    return line
        raise AssertionError(f"it ended without printing {text!r}:\n{self.stdout}\n{self.stderr}")

    def tell(self, line=""):
        self.popen.stdin.write(f"{line}\n")
        self.popen.stdin.flush()

    def finish(self, status=0):
        """Waits for the exit, checks its status, and gives what was printed."""
        code = self.popen.wait(PATIENCE * 2)
        for reader in self._readers:
            reader.join(5)
        assert code == status, f"exit status {code}:\n{self.stdout}\n{self.stderr}"
        return self.stdout

    def has_ended(self):
        return not any(reader.is_alive() for reader in self._readers)

    def result(self):
        """The JSON on the last line that the program printed."""
        return json.loads(self.finish().splitlines()[-1])

    def kill(self):
        try:
            os.killpg(self.popen.pid, 9)
        except ProcessLookupError:
            return
        self.popen.wait()
        for reader in self._readers:
            reader.join(1)


class Refused(Exception):
    def __init__(self, status, body):
        super().__init__(f"{status}: {body}")
        self.status, self.body = status, body


class Client:
    """Calls the routes of the TensorBoard at `url`."""

    def __init__(self, url):
        self.url = url
        self.program = None  # The id that requests name.
        self._last_stop = None

    def request(self, route, body=None, headers=None, **query):
        """The reply's bytes. `Refused` unless the status is 200."""
        query = {"program": self.program, **query} if self.program else query
        url = f"{self.url}data/plugin/debugger/{route}?{urllib.parse.urlencode(query)}"
        try:
            with _OPENER.open(urllib.request.Request(url, body, headers or {}), timeout=PATIENCE) as reply:
                return reply.read()
        except urllib.error.HTTPError as error:
            raise Refused(error.code, error.read().decode()) from None

    def get(self, route, **query):
        return json.loads(self.request(route, **query))

    def post(self, route, **body):
        reply = self.request(f"tab/{route}", json.dumps(body).encode())
        return msgspec.msgpack.decode(reply) if route in ("query", "live", "example") else json.loads(reply)

    def state(self):
        return self.get("tab/state")

    def wait(self, condition):
        """The first true result of `condition` on the state, which is read again at each change."""
        deadline = time.monotonic() + PATIENCE
        while not (result := condition(state := self.state())):
            assert time.monotonic() < deadline, f"gave up waiting; the state is {state['program']}"
            self.get("tab/changes", after=state["version"])
        return result

    def wait_for_program(self, condition):
        return self.wait(lambda state: state["program"] and condition(state["program"]) and state["program"])

    def wait_for_status(self, status):
        return self.wait_for_program(lambda program: program["status"] == status)

    def next_stop(self):
        """A stop that this method has not given before. Fails at once if the program ends instead."""
        known = self.state()["program"]
        already_over = known and known["status"] in ("ended", "failed", "lost") and known["id"]

        def is_new(program):
            over = program["status"] in ("ended", "failed") and program["id"] != already_over
            assert not over, f"the program {program['status']} without stopping: {program['detail']}"
            return program["stop"] and program["stop"]["id"] != self._last_stop

        stop = self.wait_for_program(is_new)["stop"]
        self._last_stop = stop["id"]
        return stop

    def command(self, action, **fields):
        stop = self.state()["program"]["stop"]
        self.post("command", action=action, stop=stop and stop["id"], **fields)

    def go(self, action="step", **fields):
        """Gives the command, and the stop that it leads to."""
        self.command(action, **fields)
        return self.next_stop()

    def break_at(self, *tensors, **fields):
        self.post("edit_breakpoints", add=[{"tensor": tensor, **fields} for tensor in tensors])

    def break_on_line(self, path, text, **fields):
        """It is the first line of the file that holds the text."""
        lines = self.get("tab/source", file=str(path))["lines"]
        number = next(number for number, line in enumerate(lines, 1) if text in line)
        self.post("edit_breakpoints", add=[{"file": str(path), "line": number, **fields}])

    def line_at(self, stop):
        """The text of the innermost line of the stop's stack."""
        frame = stop["stack"][-1]
        return self.get("tab/source", file=frame["file"])["lines"][frame["line"] - 1].strip()

    def listing(self, path="", function=None, start=0):
        stop = self.state()["program"]["stop"]["id"]
        return self.post("variables", stop=stop, frame=self._frame_of(function), path=path, start=start)

    def _frame_of(self, function):
        """The innermost frame of this function, or else the user's innermost frame."""
        frames = enumerate(self.state()["program"]["stop"]["stack"])
        return max(at for at, each in frames if (each["function"] == function if function else not each["library"]))

    def variables(self, path="", function=None):
        return {each["name"]: each for each in self.listing(path, function)["variables"]}

    def log(self):
        return [line["text"] for line in self.get("tab/log")["lines"]]

    def clear_breakpoints(self):
        self.post("edit_breakpoints", remove=self.get("tab/breakpoints")["breakpoints"])

    def is_tab_active(self):
        with _OPENER.open(f"{self.url}data/plugins_listing", timeout=PATIENCE) as reply:
            return json.load(reply)["debugger"]["enabled"]

    def saved_stops(self, count):
        """The list's rows by path, once there are this many."""

        def listed(_):
            rows = self.get("tab/saved")["rows"]
            return len(rows) == count and [{Path(row["path"]): row for row in rows}]

        return self.wait(listed)[0]

    def tensors(self):
        return {row["name"]: row for row in self.get("tab/tensors")["rows"]}

    def history(self, tensor):
        return self.get("tab/details", tensor=tensor)["history"]

    def query(self, tensor, query, slicing="", back=0):
        sample = self.history(tensor)[-1 - back]["id"]
        return msgspec.convert(self.post("query", sample=sample, query=query, slicing=slicing), Answer)

    def value(self, tensor, slicing="", back=0):
        answer = self.query(tensor, {"type": "elements", "start": 0, "stop": 1 << 20}, slicing, back)
        return unpack(answer.array).reshape(answer.shape)

    def watch(self, expression, function=None):
        query = {"frame": self._frame_of(function)} if function else {}
        self.post("edit_watches", watches=[expression])
        return self.get("tab/watches", **query)["results"][0]["result"]

    def assign(self, tensor, slicing, value, **fields):
        stop = self.state()["program"]["stop"]["id"]
        self.post("assign", stop=stop, tensor=tensor, slicing=slicing, value=value, **fields)

    def undo(self):
        self.post("undo", stop=self.state()["program"]["stop"]["id"])

    def source_line(self, stack):
        """The text of the innermost line in the user's code."""
        frame = next(frame for frame in reversed(stack) if not frame["library"])
        return self.get("tab/source", file=frame["file"])["lines"][frame["line"] - 1]

    def live_frame(self, tensors, seen=0, viewer="test", **settings):
        """The first Live reply after frame `seen` that has all the sections."""

        def read():
            reply = self.post("live", viewer=viewer, settings={"tensors": tensors, **settings}, seen=seen)
            return reply if reply["frame"] and len(reply["frame"]["sections"]) == len(tensors) else None

        return eventually(read, f"a frame of {tensors}")


class TensorBoard(Client):
    def __init__(
        self, logdir, *flags, debugger_port=0, port=None, prefix="", env=None, hide=(), stock_command=False, **launch
    ):
        """`debugger_port` 0 picks a free port, and None leaves the flag out. `hide` names modules it must not find."""
        self.logdir, self.port = logdir, port or free_port()
        self.debugger_port = free_port() if debugger_port == 0 else debugger_port
        self.address = f"localhost:{self.debugger_port}"
        super().__init__(f"http://localhost:{self.port}{prefix}/")
        code = _WITHOUT_FRAMEWORKS.format(more="".join(f", {name}=None" for name in hide))
        command = [BIN / "tensorboard"] if stock_command else [sys.executable, "-c", code]
        command += [f"--port={self.port}", "--load_fast=false", f"--path_prefix={prefix}", *flags]
        command += [f"--logdir={logdir}"] if logdir else []
        command += [f"--debugger_port={self.debugger_port}"] if self.debugger_port else []
        self.process = Process(command, env, os.getcwd(), **launch)

    def wait_until_up(self):
        self.process.wait_for("CTRL+C")
        return self


def two_ranks_meeting():
    """Return the environment in which two PyTorch ranks find each other. Each needs its own `RANK` besides."""
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
