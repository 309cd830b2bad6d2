"""Commands run under other user ids."""

import functools
import shutil
import subprocess

import pytest

OWNER, STRANGER = 60001, 60002


def as_user(user, reads_everything=True):
    """Gives the words to put ahead of a command. By default it can still reach this Python, wherever that is."""
    if not _can_change_user():
        pytest.skip("only root can run a command under another user id, and it takes util-linux's setpriv")
    return _words(user, reads_everything)


def _words(user, reads_everything):
    powers = ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"] * reads_everything
    return ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", *powers]


@functools.cache
def _can_change_user():
    return shutil.which("setpriv") and not subprocess.run([*_words(OWNER, True), "true"], check=False).returncode
