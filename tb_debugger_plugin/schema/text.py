"""Text made fit for JSON and MessagePack, which take only valid Unicode. A file's name need not be that."""

from typing import Any


def printable(text: object) -> str:
    """Spell out what is not Unicode, as Python does on stderr."""
    return str(text).encode(errors="backslashreplace").decode()


def all_printable(data: Any) -> Any:
    """Return plain data with every string and key made `printable`."""
    if isinstance(data, dict):
        return {all_printable(key): all_printable(each) for key, each in data.items()}
    if isinstance(data, list | tuple):
        return [all_printable(each) for each in data]
    return printable(data) if isinstance(data, str) and not data.isascii() else data
