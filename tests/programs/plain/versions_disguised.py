"""`tb-debugger` beside a framework that claims another version. The first two arguments are the module and the version.

For JAX and PyTorch, the version `moved` takes away a private function that the debugger needs.
"""

import importlib
import sys

from tb_debugger_plugin import cli

name, version = sys.argv.pop(1), sys.argv.pop(1)
framework = importlib.import_module(name)
if name == "jax":
    sys.modules.pop("keras", None)  # A warm interpreter has imported it.
if version == "moved" and name == "torch":
    del framework._C._has_storage
elif version == "moved":
    del framework._src.api.vjp
else:
    framework.__version__ = version
sys.exit(cli.main())
