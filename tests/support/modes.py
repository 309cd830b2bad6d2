"""One program in every mode of the debugger, compared with a plain run."""

_MOST_STOPS = 80


class Modes:
    def __init__(self, warm, board):
        self._warm, self._board = warm, board
        self.stops = []

    def same_in_every_mode(self, framework, path, *arguments, status=0):
        """Gives what `check` wrote to stderr."""
        plain = self._warm(framework, path, *arguments).finish(status)
        assert plain
        checked = self._warm(framework, "tb-debugger", "check", path, *arguments)
        assert checked.finish(status) == plain, "under check"
        assert self.idle(framework, path, *arguments).finish(status) == plain, "idle"
        assert self.with_breakpoints(framework, path, arguments=arguments).finish(status) == plain, "with breakpoints"
        return checked.stderr

    def idle(self, framework, path, *arguments):
        process = self._attached(framework, path, *arguments)
        for stop in self._each_stop(process):
            self._board.post("command", action="continue", stop=stop["id"])
        return process

    def with_breakpoints(self, framework, path, *flags, arguments=()):
        """It stops at each tensor as soon as that is listed. After many stops it only records them, to save time."""
        board = self._board
        process = self._attached(framework, *flags, path, *arguments)
        marked = set()
        self.stops = []
        for stop in self._each_stop(process):
            assert stop["reason"] != "nonfinite", stop["text"]
            self.stops.append(stop)
            names = set(board.tensors())
            if len(self.stops) == _MOST_STOPS:
                board.clear_breakpoints()
                board.break_at(*names, action="watch")
            elif names - marked:
                board.break_at(*names - marked)
            marked = names
            board.post("command", action="continue", stop=stop["id"])
        return process

    def _attached(self, framework, *words):
        board = self._board
        earlier = board.state()["program"]
        process = self._warm(framework, "tb-debugger", "run", "--address", board.address, *words)
        board.wait_for_program(lambda program: not earlier or program["id"] != earlier["id"])
        return process

    def _each_stop(self, process):
        last = None

        def has_news(program):
            return program["status"] not in ("running", "paused") or (program["stop"] or {}).get("id", last) != last

        while (program := self._board.wait_for_program(has_news))["status"] == "paused":
            last = program["stop"]["id"]
            yield program["stop"]
        assert program["status"] in ("ended", "failed"), process.stderr
