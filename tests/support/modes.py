"""One program in every mode of the debugger, compared with a plain run."""

from collections import Counter

_MOST_HITS = 80
_STATE = ("weight", "buffer", "optimizer")


class Modes:
    def __init__(self, warm, board):
        self._warm, self._board = warm, board

    def same_in_every_mode(self, framework, path, *arguments, status=0):
        """Gives what `check` wrote to stderr."""
        plain = self._warm(framework, path, *arguments).finish(status)
        assert plain
        checked = self._warm(framework, "tb-debugger", "check", path, *arguments)
        assert checked.finish(status) == plain, "under check"
        assert self.idle(framework, path, *arguments).finish(status) == plain, "idle"
        assert self.with_breakpoints(framework, path, *arguments).finish(status) == plain, "with breakpoints"
        return checked.stderr

    def idle(self, framework, path, *arguments):
        process = self._attached(framework, path, *arguments)
        for program in self._at_each_stop(process):
            self._board.post("command", action="continue", stop=program["stop"]["id"])
        return process

    def with_breakpoints(self, framework, path, *arguments):
        """Stop at each tensor as soon as that is listed. After many hits only record them, to save time."""
        board = self._board
        process = self._attached(framework, path, *arguments)
        kinds = {}
        stands_for = {}
        catalog_version = None
        hits_left = _MOST_HITS
        for program in self._at_each_stop(process):
            stop = program["stop"]
            assert stop["reason"] != "nonfinite", stop["text"]
            if program["catalog_version"] != catalog_version:
                catalog_version = program["catalog_version"]
                new = {name: row["kind"] for name, row in board.tensors().items() if name not in kinds}
                stands_for |= self._mark(new)
                kinds |= new
            if hits_left > 0:
                hits_left -= stands_for.get(stop["tensor"], 1)
                if hits_left <= 0:
                    board.clear_breakpoints()
                    board.break_at(*kinds, action="watch")
            board.post("command", action="continue", stop=stop["id"])
        return process

    def _mark(self, kinds):
        """Set a breakpoint on each tensor, and return for how many tensors each of those that pause stands.

        A step meets all of its state at one place, so one tensor of each such kind pauses and the others are recorded.
        """
        first = {}
        stands_for = Counter(first.setdefault(kind, name) if kind in _STATE else name for name, kind in kinds.items())
        if kinds:
            added = [{"tensor": name, "action": "break" if name in stands_for else "watch"} for name in kinds]
            self._board.post("edit_breakpoints", add=added)
        return stands_for

    def _attached(self, framework, *words):
        board = self._board
        earlier = board.state()["program"]
        process = self._warm(framework, "tb-debugger", "run", "--address", board.address, *words)
        board.wait_for_program(lambda program: not earlier or program["id"] != earlier["id"])
        return process

    def _at_each_stop(self, process):
        last = None

        def has_news(program):
            return program["status"] not in ("running", "paused") or (program["stop"] or {}).get("id", last) != last

        while (program := self._board.wait_for_program(has_news))["status"] == "paused":
            last = program["stop"]["id"]
            yield program
        assert program["status"] in ("ended", "failed"), process.stderr
