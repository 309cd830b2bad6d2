"""`tb-debugger` with the working directory held to the rules of Mountpoint for S3.

A file is opened for writing only once, and nothing is renamed. The first argument is `delete` or `keep`, for
Mountpoint with and without `--allow-delete`.
"""

import errno
import os
import sys

from tb_debugger_plugin import cli

may_delete, bucket = sys.argv.pop(1) == "delete", os.getcwd()


def is_inside(path):
    return not isinstance(path, int) and os.path.abspath(path).startswith(bucket)


def refuse(event, arguments):
    if event == "open" and is_inside(arguments[0]) and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        is_refused = os.path.exists(arguments[0])
    elif event in ("os.rename", "os.chmod", "os.link", "os.symlink", "os.truncate", "os.remove"):
        is_refused = is_inside(arguments[0]) and not (event == "os.remove" and may_delete)
    else:
        return
    if is_refused:
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))


sys.addaudithook(refuse)
sys.exit(cli.main())
