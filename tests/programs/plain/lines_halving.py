"""The module that `lines_in_thread.py` reloads."""


def halved(x):
    half = x / 2
    return half
