"""TensorBoard's entry point. It loads the rest only when that is needed, so TensorBoard starts fast."""

import argparse
import atexit
import threading
from typing import TYPE_CHECKING, Any

from tensorboard.plugins import base_plugin
from werkzeug.exceptions import NotFound

from .hosting import flags as debugger_flags
from .hosting.web_server import WebServer
from .protocol.rendezvous import Rendezvous

if TYPE_CHECKING:
    from .hosting.wiring import Wiring

_TICK_SECONDS = 0.25


class DebuggerLoader(base_plugin.TBLoader):  # type: ignore[misc]
    """The object that TensorBoard calls to define the plugin's flags and to load it."""

    def define_flags(self, parser: argparse.ArgumentParser) -> None:
        debugger_flags.define(parser)

    def fix_flags(self, flags: argparse.Namespace) -> None:
        debugger_flags.check(flags)

    def load(self, context: Any) -> "_DebuggerPlugin":
        return _DebuggerPlugin(context.flags)


class _DebuggerPlugin(base_plugin.TBPlugin):  # type: ignore[misc]
    plugin_name = "debugger"

    def __init__(self, flags: argparse.Namespace) -> None:
        self._flags = flags
        self._web_server = WebServer(flags)
        self._logdir = "" if getattr(flags, "debugger_scratch_logdir", False) else flags.logdir
        folders = dict.fromkeys(filter(None, (self._logdir, *debugger_flags.folders_with_stops(flags))))
        self._meetings = [Rendezvous(each) for each in folders]
        self._wiring: Wiring | None = None
        self._loading, self._closing = threading.Lock(), threading.Event()
        if debugger_flags.port_of(flags) != debugger_flags.NO_PORT:
            self._load()
        threading.Thread(target=self._keep_time, name="tb-debugger-clock", daemon=True).start()
        atexit.register(self._close)

    def is_active(self) -> bool:
        return self._load().is_active()

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(es_module_path="/index.js", tab_name="Debugger", disable_reload=True)

    def get_plugin_apps(self) -> dict[str, Any]:
        return {"/*": self._serve}

    def _serve(self, environ: dict[str, Any], start_response: Any) -> Any:
        route = environ["PATH_INFO"].partition(f"/data/plugin/{self.plugin_name}")[2].rstrip("/")
        return self._load().applications.get(route, NotFound())(environ, start_response)

    def _load(self) -> "Wiring":
        with self._loading:
            if self._wiring is None:
                from .hosting.wiring import Wiring

                self._wiring = Wiring(self._flags, self._logdir, self._web_server)
            return self._wiring

    def _keep_time(self) -> None:
        while not self._closing.wait(_TICK_SECONDS):
            for rendezvous in filter(Rendezvous.is_marked, self._meetings):
                self._load().invite_beholders(rendezvous)
            if self._wiring:
                self._wiring.tick()

    def _close(self) -> None:
        self._closing.set()
        if self._wiring:
            self._wiring.close()
