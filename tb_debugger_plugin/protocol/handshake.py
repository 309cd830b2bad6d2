"""The opening of a program's stream: each side finds out that the other is the owner's, or knows the token.

1. The program sends its version and a random challenge, as gRPC metadata.
2. A TensorBoard with a token answers with a challenge of its own, and a proof over both. One without admits only its
   owner, and answers with its version alone.
3. The program goes on only if that proof holds or the listener is its owner's. If it was challenged, its own proof
   is its first chunk.

Metadata can be read by both sides whatever has become of the messages. The stream that follows is not encrypted.
"""

import secrets
from collections.abc import Mapping
from typing import TypeAlias

from . import tokens
from .native import VERSION

VERSION_KEY, _CHALLENGE_KEY, _PROOF_KEY = "tb-debugger-version", "tb-debugger-challenge", "tb-debugger-proof"
SECONDS = 5  # Neither side waits longer for the other.

Metadata: TypeAlias = tuple[tuple[str, str], ...]
ANSWER: Metadata = ((VERSION_KEY, VERSION),)


def is_answer(metadata: Mapping[str, object]) -> bool:
    """Return whether a debugger has taken the call. gRPC gives empty metadata for a call that has failed."""
    return VERSION_KEY in metadata


class ProgramSide:
    """The program's part of one handshake."""

    def __init__(self, token: str | None) -> None:
        self._token, self._challenge = token or "", secrets.token_hex(16)
        self.opening: Metadata = ((VERSION_KEY, VERSION), (_CHALLENGE_KEY, self._challenge))

    def is_proved_by(self, answer: Mapping[str, object]) -> bool:
        expected = tokens.proof(self._token, "server", self._challenge, answer.get(_CHALLENGE_KEY))
        return bool(self._token) and tokens.is_same(answer.get(_PROOF_KEY), expected)

    def first_chunks(self, answer: Mapping[str, object]) -> list[bytes]:
        if _CHALLENGE_KEY not in answer:
            return []
        return [tokens.proof(self._token, "program", self._challenge, answer[_CHALLENGE_KEY]).encode()]


class ServerSide:
    """The part of a TensorBoard that has a token."""

    def __init__(self, token: str, opening: Mapping[str, object]) -> None:
        challenges = opening.get(_CHALLENGE_KEY), secrets.token_hex(16)
        self._expected = tokens.proof(token, "program", *challenges)
        proof = tokens.proof(token, "server", *challenges)
        self.answer: Metadata = (*ANSWER, (_CHALLENGE_KEY, challenges[1]), (_PROOF_KEY, proof))

    def is_proved_by(self, first_chunk: bytes) -> bool:
        return tokens.is_same(first_chunk.decode("latin-1"), self._expected)
