"""The rules that recognise a secret: by the name that a value has, or by how one is written in a text.

A name such as `password` is enough. One such as `sort_key` or `max_tokens` only hints, so the value must also look
random. docs/reference/security.md has the rules for users.
"""

import re
from collections.abc import Iterator

_HINT = re.compile(r"token|key|secret|pass|pwd|cred|auth|cookie|sig|webhook")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These match a name's words, in lower case with spaces between.
_HINTING = re.compile(r"(token|key|secret|password|credential)s?\b|\b(pass|pwd|creds|auth|sig|signature|webhook)\b")
_CERTAIN = re.compile(
    r"(passw(or)?d|pass ?phrase|secret|credential|\bcred|authorization|\bauth|cookie| pwd|(db|user|smtp|mail) pass"
    r"|(api|access|private|secret|auth|hf|hub) ?(key|token))s?$"
)
_OF_LANGUAGE = re.compile(
    r"\b([bes]o[sdt]|pad|unk|sep|cls|mask|blank|special|placeholder|image|video|audio|start|end|stop|first|last|next"
    r"|prev|current|new|predicted|target|per|to) ?token$"
)
_CREDENTIAL = re.compile(r"(?![\d_]+$)\w[!-~]{3,}", re.ASCII)  # A vocabulary's tokens are short, bracketed or numbers.
_NO_VALUE = re.compile(r"true|false|none|null|yes|no|on|off|[01]?|\[redacted\]|[$%]?[{(][\w.]*[})]s?", re.IGNORECASE)

_RUN = re.compile(r"[A-Za-z0-9]{8,}")
_ORDINARY_RUN = re.compile(r"(?=.{,19}$)(\D*(\d\D*){,2}|\D*\d{,8})|([A-Z][a-z]{2,})+")  # Words, and few digits.
_IDENTIFIER = re.compile(r"[A-Za-z_]+|\w+(\.\w+)+|.{,5}")

# Each of these marks a secret by its form alone, with its last group.
_FORMS = [
    re.compile(r"://[^\s/:@'\"]*:([^\s/'\"]+)@"),
    re.compile(r"://([\w-]{20,})@"),
    re.compile(r"B(?:earer|asic) (?![A-Za-z][a-z-]+\b(?![\w.~+/=-]))([\w.~+/=-]{6,})"),
    re.compile(r"\b((?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abps]-|AKIA)[\w-]{,60}[A-Za-z0-9]{16}[\w-]*)"),
]

_NAME_SO_FAR = re.compile(r"[\w-]*$")
_NAME_GOES_ON = re.compile(r"[\w-]{,60}")
# What stands between a name and its literals in `a = `, `"a": `, `["a"] = [`, `a: str = ` or `"a", default=`.
_ASSIGNED = re.compile(r"""\\?["']?\]?(?:: str)?\s*(?:(?P<comma>,)|[:=](?!=))\s*(?P<many>[\[({])?""")
_LITERAL = re.compile(r"""[\s,]*(?:\w+=|["'][\w -]*["']\s*:\s*)?b?(\\?["'])(.*?)(?:\1|$)""")
# A value with no quotes, as in a URL, a header or a command line.
_BARE = re.compile(r"""(=|: ?| )([^\s&"',;()\[\]{}\\]+)""")


def is_secret(name: str, value: str) -> bool:
    """Return whether a variable, an argument or a field with this name and this value holds a secret."""
    if not _HINT.search(name.lower()) or _NO_VALUE.fullmatch(value):
        return False
    words = words_of(name)
    if _CERTAIN.search(words):
        return True
    if words.endswith("token") and not _OF_LANGUAGE.search(words) and _CREDENTIAL.fullmatch(value):
        return True
    return bool(_HINTING.search(words)) and looks_random(value)


def words_of(name: str) -> str:
    """Return "hf token" for `--hf-token`, `HF_TOKEN` and `hfToken` alike."""
    return " ".join(_WORD.findall(name)).lower()


def looks_random(value: str) -> bool:
    return " " not in value and not all(map(_ORDINARY_RUN.fullmatch, _RUN.findall(value)))


def spans_in(text: str, is_data: bool = False) -> Iterator[tuple[int, int]]:
    """Return where the text has secrets. Unless it `is_data`, it may be code, in which `token=name` is none."""
    for form in (each for each in _FORMS if each.search(text)):  # Few texts have any, and a search is quicker.
        yield from (each.span(1) for each in form.finditer(text) if not _NO_VALUE.fullmatch(each[1]))
    for hint in _HINT.finditer(text.encode("ascii", "replace").decode().lower()):
        start, end = hint.span()
        start -= len(_NAME_SO_FAR.findall(text[max(0, start - 60) : start])[0])
        end += len(_NAME_GOES_ON.findall(text[end : end + 60])[0])
        yield from _quoted_after(text, text[start:end], end)
        if (bare := _BARE.match(text, end)) and is_secret(text[start:end], bare[2]):
            before = text[max(0, start - 1000) : start].rpartition("\n")[2]
            is_text = is_data or before.endswith(("?", "&")) or before.count('"') % 2 or before.count("'") % 2
            is_value = looks_random(bare[2]) or not _IDENTIFIER.fullmatch(bare[2])
            if (bare[1] != " " or text[start] == "-") and (is_value or (is_text and bare[1] == "=")):
                yield bare.span(2)


def _quoted_after(text: str, name: str, place: int) -> Iterator[tuple[int, int]]:
    """Return the secrets among the literals that are assigned to the name, or that follow it as a default does."""
    if not (assigned := _ASSIGNED.match(text, place)):
        return
    place = assigned.end()
    while literal := _LITERAL.match(text, place):
        if is_secret(name, literal[2]) and (not assigned["comma"] or looks_random(literal[2])):
            yield literal.span(2)
        if not assigned["many"]:
            break
        place = literal.end()
