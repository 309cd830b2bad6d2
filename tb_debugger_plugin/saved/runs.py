"""The writer and reader of a run recording. Its header is the last file to appear."""

import functools
import os
import uuid
from contextlib import suppress
from pathlib import Path

from msgspec import structs

from ..schema.moment import Moment
from ..tensors.dtypes import Array
from . import private_files
from .digests import Digested
from .folder import Folder, Unreadable, refuse_if_closed
from .format import CONTENTS_FILE, HEADER_FILE, StoredTensor, tensor_file
from .mounts import abilities_of
from .redaction import Redactor
from .run_format import RUN_FORMAT, RUN_HEADER_FILE, Digest, RunContents, RunHeader
from .writing import Draft

_DRAFT = ".unfinished-recording"


def is_recording(folder: Path) -> bool:
    return os.path.isfile(folder / RUN_HEADER_FILE) and os.path.isfile(folder / CONTENTS_FILE)


def files_in_the_way(folder: Path) -> list[str]:
    """Return the names of the files that a recording in this folder would replace."""
    return [name for name in (RUN_HEADER_FILE, CONTENTS_FILE, tensor_file(0)) if os.path.lexists(folder / name)]


class RunDraft:
    """A recording that is being written: in a hidden folder or, where its files cannot be moved out, in place.

    Every method raises OSError if the disk refuses.
    """

    def __init__(self, folder: Path) -> None:
        self.digests: dict[str, Digest] = {}
        self.stored_bytes = 0
        private_files.make_folder(folder, exist_ok=True)
        self._folder = folder
        self._hidden = folder / f"{_DRAFT}-{uuid.uuid4().hex}" if abilities_of(folder).renames else None
        if self._hidden:
            private_files.make_folder(self._hidden)
        self._draft = Draft(self._hidden or folder, lambda _: None)

    def add(self, fingerprint: str, digested: Digested) -> None:
        sample, sums = self._store(fingerprint, digested.sample), self._store(f"{fingerprint}.sums", digested.sums)
        self.digests[fingerprint] = structs.replace(digested.digest, sample=sample, sums=sums)

    def _store(self, name: str, array: Array | None) -> StoredTensor | None:
        if array is None:
            return None
        self.stored_bytes += array.nbytes
        return self._draft.add(name, Moment(), array)

    def finish(self, header: RunHeader, contents: RunContents) -> int:
        """Return the recording's size in bytes."""
        self._draft.seal(RUN_HEADER_FILE, header, contents)
        files = self._draft.files
        if self._hidden:
            if any(os.path.lexists(self._folder / each.name) for each in files):
                raise FileExistsError("another recording is there")
            files = [each.rename(self._folder / each.name) for each in files]
            self._hidden.rmdir()
        return sum(each.stat().st_size for each in files)

    def discard(self) -> None:
        with suppress(OSError):
            for each in self._draft.files:
                each.unlink(missing_ok=True)
            if self._hidden:
                self._hidden.rmdir()


class StoredRun(Folder):
    """One recording. Making it reads only the header, and every method may raise `Unreadable`.

    A recording may have been written with its secrets, so they are removed from what it gives.
    """

    noun = "recording"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        header, self._redactor = self._header(RUN_HEADER_FILE, RunHeader, RUN_FORMAT), Redactor()
        self.header = structs.replace(header, command=tuple(self._redactor.command(header.command)))

    @functools.cached_property
    def contents(self) -> RunContents:
        contents = self._contents(RunContents, self.header.contents_crc32)
        if not contents.steps:
            raise Unreadable(f"the recording {self.path} is empty: it has no step")
        return structs.replace(contents, sources=self._redactor.data(contents.sources, "sources"))

    def digest(self, fingerprint: str) -> Digest:
        if fingerprint not in self.contents.digests:
            raise self._damaged(f"{CONTENTS_FILE} names a tensor that it does not have")
        return self.contents.digests[fingerprint]

    def digested(self, fingerprint: str) -> Digested:
        digest = self.digest(fingerprint)
        sample, sums = (self._read(each) if each else None for each in (digest.sample, digest.sums))
        return Digested(digest, sample, sums)


def open_run(given: str | os.PathLike[str]) -> StoredRun:
    """Open the recording in a folder. `Unreadable` says what is there in place of a whole one."""
    folder = Path(given)
    if not os.path.isdir(folder):
        why = "it is not a folder" if os.path.exists(folder) else "it does not exist"
        raise Unreadable(f"there is no recording at {folder}: {why}")
    refuse_if_closed(folder)
    if os.path.exists(folder / HEADER_FILE):
        raise Unreadable(f"{folder} is a saved stop, not a recording: see it with `tb-debugger open`")
    present = files_in_the_way(folder)
    if present == [tensor_file(0)] or (RUN_HEADER_FILE not in present and any(folder.glob(f"{_DRAFT}*"))):
        raise Unreadable(f"the recording {folder} is unfinished: its program is still running, or was killed")
    if not present:
        raise Unreadable(f"{folder} holds no recording: make one with `tb-debugger record --out DIR SCRIPT`")
    run = StoredRun(folder)
    run.check_files()
    return run
