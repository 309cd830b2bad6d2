"""A script that runs the one that its arguments name, and swallows any `Exception`."""

import runpy
import sys

try:
    runpy.run_path(sys.argv.pop(1), run_name="__main__")
except Exception:
    pass
finally:
    print("done")
