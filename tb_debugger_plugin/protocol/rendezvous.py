"""The files by which a Beholder and a plain TensorBoard on one machine find each other in the log directory.

The Beholder leaves a marker. TensorBoard, on seeing it, opens a loopback port and leaves the address.
TensorBoard may serve any folder above the Beholder's, so each of those is marked too, but in the temporary folder.
"""

import getpass
import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path, PurePosixPath

import msgspec

from ..schema.paths import is_url

_MARKER, _ADDRESS = "beholder.marker", "beholder.address"


class Address(msgspec.Struct, frozen=True):
    """TensorBoard's port and token. It has no host, so a file in a shared log directory cannot send tensors away."""

    port: int
    token: str


class Rendezvous:
    """The reader and writer of the files by which the two sides of one log directory meet."""

    def __init__(self, logdir: str, may_write_there: bool = True) -> None:
        path = Path(logdir) if is_url(logdir) else Path(logdir).expanduser().resolve()
        user = str(os.getuid()) if hasattr(os, "getuid") else getpass.getuser()
        digest = hashlib.sha256(os.fsencode(path) + user.encode()).hexdigest()[:24]
        self._places = [] if is_url(logdir) else [path / "plugins" / "debugger"]
        # This serves when the log directory is a URL, or cannot be written.
        self._places.append(Path(tempfile.gettempdir(), f"tb-debugger-{digest}"))
        self._writable = self._places if may_write_there else self._places[-1:]

    def mark(self) -> None:
        self._write(_MARKER, b"")

    def is_marked(self) -> bool:
        return any(os.path.exists(place / _MARKER) for place in self._places)

    def publish(self, address: Address) -> None:
        self._write(_ADDRESS, msgspec.json.encode(address))

    def withdraw(self, address: Address) -> None:
        for place in self._places:
            if _read(place) == address:
                with suppress(OSError):
                    (place / _ADDRESS).unlink()

    def addresses(self) -> list[Address]:
        return [address for address in map(_read, self._places) if address]

    def _write(self, name: str, data: bytes) -> None:
        for place in self._writable:
            with suppress(OSError):
                place.mkdir(parents=True, exist_ok=True)
                descriptor, draft = tempfile.mkstemp(dir=place)  # Readable by this user alone.
                try:
                    with os.fdopen(descriptor, "wb") as file:
                        file.write(data)
                    os.replace(draft, place / name)
                    return
                finally:
                    Path(draft).unlink(missing_ok=True)


def at_and_above(logdir: str) -> list[Rendezvous]:
    """Return the rendezvous of a folder and of each above it, nearest first, on both sides of a symbolic link."""
    if is_url(logdir):
        scheme, _, path = logdir.partition("://")
        above = [f"{scheme}://{each}" for each in PurePosixPath(path).parents[:-1]]
    else:
        given = Path(os.path.abspath(os.path.expanduser(logdir)))
        above = list(map(str, dict.fromkeys((*given.parents, *given.resolve().parents))))
    return [Rendezvous(logdir), *(Rendezvous(each, may_write_there=False) for each in above)]


def _read(place: Path) -> Address | None:
    try:
        with (place / _ADDRESS).open("rb") as file:
            if hasattr(os, "getuid") and os.fstat(file.fileno()).st_uid != os.getuid():
                return None
            return msgspec.json.decode(file.read(1000), type=Address)
    except (OSError, msgspec.DecodeError):
        return None
