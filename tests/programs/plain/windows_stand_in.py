"""A `sitecustomize` that makes TensorBoard fail where it would hang on Windows.

There, NumPy's import waits for any read of standard input that is under way.
"""

import os
import sys
import threading

read = os.read
begun = threading.Event()
blocks = []


def noted_read(descriptor, size):
    blocks.append(os.path.sameopenfile(descriptor, 0))
    begun.set()
    return read(descriptor, size)


def audit(event, arguments):
    if event == "import" and arguments[0] == "numpy" and begun.wait() and any(blocks):
        os.write(2, b"deadlock")
        os._exit(1)


if "--load_fast=false" in sys.orig_argv:
    os.read = noted_read
    sys.addaudithook(audit)
    open("stood in", "w").close()
