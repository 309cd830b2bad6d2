"""The NaNs and Infs that no update consumes, as in a validation loss or a batch that is skipped."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial

from msgspec import structs

from ....schema.catalog import STEP_START, user_line
from ....schema.control import Breakpoint
from ....schema.health import Finding
from ....schema.moment import Moment
from ....schema.origin import ChainOp, Origin
from ..diagnosis import Fault
from ..examples import unknown
from . import intent

_ALWAYS_TRACED = 8  # After this many at one place in the program, only every doubling of the count is followed back.
_MOST_FINDINGS = 100
_NOT_KEPT = "this batch was not kept"
_EARLIER = (
    "This is the origin of an earlier batch that went wrong at the same place. The last one was not followed back."
)


class UnusedValues:
    """Holds non-finite values back until they prove unused, and then counts them by origin."""

    def __init__(self, publish: Callable[[Finding], None]) -> None:
        self._findings: dict[ChainOp, Finding] = {}
        self.waiting: list[tuple[Origin, Moment]] = []  # An update may yet consume these.
        # It gives the latest one as a fault, and lasts until a healthy update, in case the program dies of that one.
        self.latest: Callable[[], Fault] | None = None
        self._publish = publish
        self._counts: Counter[Hashable] = Counter()
        self._origins: dict[Hashable, Origin] = {}

    def add(self, site: Hashable, moment: Moment, diagnose: Callable[[], Fault], may_be_meant: bool = False) -> None:
        """Hold a value back, unless it `may_be_meant` and the code that made it goes on to expect NaNs."""
        count = self._counts[site] = self._counts[site] + 1
        if count <= _ALWAYS_TRACED or count.bit_count() == 1:
            fault = diagnose()
            self.latest, self._origins[site] = lambda: fault, fault.origin
        else:
            self.latest = partial(_traced_late, diagnose, self._origins[site])
        if not (may_be_meant and intent.expects_nans(self._origins[site].stack)):
            self.waiting.append((self._origins[site], moment))

    def add_known(self, origin: Origin, moment: Moment) -> None:
        self.waiting.append((origin, moment))

    def consumed(self, origin: Origin) -> None:
        """Forget the values of an origin that has become a fault, and so is no finding."""
        self.waiting = [(each, moment) for each, moment in self.waiting if each.chain[0] != origin.chain[0]]
        self.latest = None

    def forget_latest(self) -> None:
        self.latest = None

    def confirm(self) -> None:
        """Make findings of the waiting values, which no update can consume any more."""
        waiting, self.waiting = self.waiting, []
        for origin, moment in waiting:
            known = self._findings.get(key := origin.chain[0])
            if known or len(self._findings) < _MOST_FINDINGS:
                found = structs.replace(known, count=known.count + 1) if known else _finding(origin, moment)
                self._findings[key] = found
                self._publish(found)


def _traced_late(diagnose: Callable[[], Fault], earlier: Origin) -> Fault:
    """Diagnose a value whose ops may be gone. An earlier one at its site then tells the line, but not the values."""
    if (fault := diagnose()).origin.chain[0] == earlier.chain[0]:
        return fault
    return Fault(structs.replace(earlier, inputs=(), output=None, examples=unknown(_NOT_KEPT), caveat=_EARLIER), {})


def _finding(origin: Origin, moment: Moment) -> Finding:
    where = "" if origin.is_inference else ", in a batch that no update used"
    where = where if moment.batch is None else ", in an evaluation batch"
    text = " ".join(filter(None, [f"{origin.headline}{where}:", origin.cause, origin.remedy, origin.caveat]))
    layer = origin.chain[0].layer
    point = Breakpoint(layer or STEP_START)
    return Finding("unused_nonfinite", point.tensor, text, moment.step, user_line(origin.stack), point, layer=layer)
