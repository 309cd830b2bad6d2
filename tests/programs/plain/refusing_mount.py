"""`tb-debugger` on a file system that lacks one call. The first argument is its audit event, such as `os.rename`."""

import errno
import sys

from tb_debugger_plugin import cli

refused = sys.argv.pop(1)


def refuse(event, _):
    if event == refused:
        raise OSError(errno.ENOSYS, "Function not implemented")


sys.addaudithook(refuse)
sys.exit(cli.main())
