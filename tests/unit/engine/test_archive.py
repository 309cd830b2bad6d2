"""The search for saved stops is bounded, says what it leaves out, and reads only headers."""

import argparse
import os

from support.written_stops import write_stop

from tb_debugger_plugin.engine.debugger import Debugger
from tb_debugger_plugin.hosting.flags import folders_with_stops
from tb_debugger_plugin.links.saved import archive, search
from tb_debugger_plugin.saved.reading import StoredStop


def listing_of(folder, extra=None):
    found = archive.FolderArchive(Debugger(1 << 20), [str(folder)], extra, str(folder))
    found.refresh()
    return found.listing()


def test_of_too_many_stops_the_newest_and_the_featured_one_are_listed_by_their_headers(tmp_path, monkeypatch):
    paths = [write_stop(tmp_path) for _ in range(5)]
    for age, path in enumerate(paths):
        os.utime(path, (age, age))
    monkeypatch.setattr(archive, "_LISTED", 3)
    monkeypatch.delattr(StoredStop, "contents")
    listing = listing_of(tmp_path, str(paths[0]))
    assert [row.path for row in listing.rows] == [str(paths[place]) for place in (4, 3, 0)]
    assert listing.notices == ("Only the newest 3 of 5 saved stops are listed.",)


def test_a_search_that_is_cut_short_says_so_and_still_finds_what_the_tab_has_saved(tmp_path, monkeypatch):
    for number in range(20):
        (tmp_path / f"class{number}").mkdir()
    saved = write_stop(tmp_path / "plugins/debugger/stops")
    monkeypatch.setattr(search, "_FOLDERS", 10)
    listing = listing_of(tmp_path)
    assert [row.path for row in listing.rows] == [str(saved)] and "--debugger_stops" in listing.notices[0]


def test_every_local_folder_of_a_logdir_spec_is_searched():
    flags = argparse.Namespace(logdir="", logdir_spec="a:/runs/a,runs/b,gs://bucket/c,d:gs://bucket/d")
    assert folders_with_stops(flags) == ["/runs/a", "runs/b"]
