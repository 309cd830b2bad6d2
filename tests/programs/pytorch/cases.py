"""The command line of a program that has a function for each case: `python PROGRAM.py CASE [ARGUMENTS]`."""

import argparse
import ast
import gc

import numpy as np
import torch


def command_line():
    parser = argparse.ArgumentParser()
    parser.add_argument("case", nargs="?", help="the name of a function in the program")
    parser.add_argument("arguments", nargs="*", type=literal, help="what to call it with")
    parser.add_argument("--device", choices=["cpu", "simulated", "cuda"], default="cpu")
    parser.add_argument("--check-weights", action="store_true", help="say at the end whether the weights are finite")
    return parser.parse_intermixed_args()


def literal(word):
    """Return the Python value that the word spells, or else the word."""
    try:
        return ast.literal_eval(word)
    except (ValueError, SyntaxError):
        return word


def run_case(functions):
    """Call the one of the program's functions that the command line names."""
    options = command_line()
    try:
        functions[options.case](*options.arguments)
    finally:
        if options.check_weights:
            print("finite", _are_weights_finite())


def _are_weights_finite():
    """Look at every weight that is alive. After a fault, its traceback keeps the case's variables alive."""
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    weights = [each for each in tensors if type(each) is torch.nn.Parameter]
    weights = weights or [each for each in tensors if each.is_leaf and each.requires_grad]
    return bool(weights) and all(np.isfinite(each.detach().tolist()).all() for each in weights)
