"""A tensor with one axis more than the debugger can show, whose last axis has the length `sys.argv[1]`."""

import sys

import torch

import tb_debugger_plugin as tbdbg
from tb_debugger_plugin.tensors import limits

tbdbg.watch("deep", torch.ones([1] * limits.RANK + [int(sys.argv[1])]))
tbdbg.watch("flat", torch.ones(2))
