"""Print the path of the newest Python from one version to another, on PATH or of pyenv, or nothing if there is none.

Usage: find_python.py 3.10 3.11
"""

import os
import re
import subprocess
import sys
from pathlib import Path

# A shim of pyenv fails unless its version is active, and Debian's Python may lack what makes an environment.
_IS_USABLE = "import ensurepip, sys; assert sys.version_info.releaselevel == 'final'"


def find(first, last):
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    folders = [*map(Path, os.get_exec_path()), *sorted(pyenv.glob("versions/3.*[0-9]/bin"))]
    paths = [path for each in folders for path in each.glob("python3.*") if re.fullmatch(r"python3\.\d+", path.name)]
    for path in sorted(paths, key=minor_of, reverse=True):
        is_wanted = minor_of(first) <= minor_of(path) <= minor_of(last) and os.access(path, os.X_OK)
        if is_wanted and subprocess.run([path, "-c", _IS_USABLE], capture_output=True).returncode == 0:
            return path
    return ""


def minor_of(name):
    return int(str(name).rpartition(".")[2])


if __name__ == "__main__":
    print(find(*sys.argv[1:]))
