"""The secret that a program and a TensorBoard share, and the proof of knowing it without sending it."""

import hmac
import os
import re
from pathlib import Path

VARIABLE, FILE_VARIABLE = "TB_DEBUGGER_TOKEN", "TB_DEBUGGER_TOKEN_FILE"


def read_token(file: str | None = None) -> str | None:
    """Return the token from a file or the environment. No flag takes it: other users can read a command line."""
    file = file or (None if os.environ.get(VARIABLE) else os.environ.get(FILE_VARIABLE))
    try:
        path = file and Path(os.path.expanduser(file))
        text = path.read_text(encoding="utf-8-sig", errors="replace") if path else os.environ.get(VARIABLE, "")
    except OSError as error:
        raise ValueError(f"cannot read the debugger's token from {file}: {error.strerror}") from None
    token = text.strip()
    if (file or token) and not re.fullmatch(r"[ -~]{1,1000}", token):
        raise ValueError(f"the debugger's token in {file or VARIABLE} must be one line of 1 to 1000 ASCII characters")
    return token or None


def proof(token: str, *occasion: object) -> str:
    """Return text that only a holder of the token can compute, and that is good for no other occasion."""
    return hmac.new(token.encode(), ascii(occasion).encode(), "sha256").hexdigest()


def is_same(given: object, expected: str) -> bool:
    """Compare in constant time."""
    return hmac.compare_digest(ascii(given), ascii(expected))
