"""The Save button. A save may take minutes, so it goes on after the request has been answered."""

import threading

from msgspec import structs

from ..schema.control import Stop
from .archive import Archive
from .bodies import StopRequest
from .commands import Stale, refuse_if_saved
from .debugger import Debugger
from .link import Link
from .program import Program


def start(debugger: Debugger, archive: Archive, program: Program, asked: StopRequest) -> None:
    """Have each paused rank of the job save its own part."""
    refuse_if_saved(program)
    if not program.capabilities.can_save:
        raise ValueError("only a program attached with tbdbg.attach() or tb-debugger run can save a stop")
    with debugger.changing():
        if program.stop is None or program.stop.id != asked.stop:
            raise Stale("the program has moved on since this command was given")
        for rank in debugger.group_of(program):
            if rank.stop and rank.link and not rank.is_saving:
                rank.is_saving, rank.save_error = True, ""
                arguments = debugger, rank, rank.link, rank.link_stop, rank.stop, archive
                threading.Thread(target=_save, args=arguments, name="tb-debugger-save", daemon=True).start()


def _save(debugger: Debugger, program: Program, link: Link, link_stop: int, stop: Stop, archive: Archive) -> None:
    error = ""
    try:
        stop = structs.replace(stop, saved=link.save(link_stop, archive.folder_for_saving))
        archive.refresh()
    except (ValueError, IndexError) as refusal:
        error = str(refusal)
    finally:
        with debugger.changing():
            program.is_saving = False
            program.notices.pop("saving", None)
            if program.last_stop and program.last_stop.id == stop.id:
                program.stop, program.last_stop, program.save_error = program.stop and stop, stop, error
