"""A script with a Beholder that waits for a line, and then ends by `exit` or `raise`, as the argument says."""

import sys

from tb_debugger_plugin import Beholder


def main():
    beholder = Beholder("logs")
    input()
    if sys.argv[1] == "exit":
        sys.exit("fatal")
    raise ZeroDivisionError


main()
