"""Looking into any Python object through the built-in types' own methods.

So no property, `__getattr__`, `__len__`, `__repr__` or `__eq__` of the program's runs. Even `isinstance` is avoided,
since it may read a `__class__` property.
"""

import builtins
import collections
import enum
import itertools
import re
import types
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from ...tensors.names import key_of

_LONGEST_TEXT = 200
_PLAIN: tuple[Any, ...] = (bool, int, float, complex, str, bytes)
# Python 3.15 adds `frozendict`, and the stand-in for a `lazy import` that has not been used yet.
_MAPPINGS: tuple[Any, ...] = (dict, getattr(builtins, "frozendict", dict))
_LAZY_IMPORT = getattr(types, "LazyImportType", ModuleType)
_COLLECTIONS: tuple[Any, ...] = (*_MAPPINGS, list, tuple, collections.deque, set, frozenset)
_CODE = (type, ModuleType, _LAZY_IMPORT, FunctionType, BuiltinFunctionType, MethodType)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # A PyTorch module keeps its parts in these.
_WRAPPED = {"UserDict": "data", "UserList": "data", "ListWrapper": "_storage"}
_SPELLED = re.compile(r"[!-&(-\[\]-~]+( [!-&(-\[\]-~]+)*")  # An expression can have such a key between quotes.
_PRINTABLE = {"builtins": ("range",), "torch": ("dtype", "device", "Size"), "pathlib": ("PosixPath", "WindowsPath")}
_SLOT = (MemberDescriptorType, GetSetDescriptorType)


class Part(NamedTuple):
    """An item or an attribute."""

    name: str
    step: str
    item: object


def is_a(item: object, kind: Any) -> bool:
    return issubclass(type(item), kind)


def is_code(item: object) -> bool:
    return is_a(item, _CODE)


def type_name(item: object) -> str:
    return _name_of(type(item))


def _name_of(kind: type) -> str:
    return str(vars(type)["__name__"].__get__(kind))


def _classes(kind: type) -> tuple[type, ...]:
    return tuple(vars(type)["__mro__"].__get__(kind))


def _in_class(kind: type) -> collections.ChainMap[str, Any]:
    return collections.ChainMap(*(vars(type)["__dict__"].__get__(each) for each in _classes(kind)))


def is_built_in(item: object, attribute: str) -> bool:
    """Return whether compiled code, and not a property, gives the attribute."""
    return type(_in_class(type(item)).get(attribute)) is GetSetDescriptorType


def plain(item: object) -> Any:
    """Return a number or a string as the built-in type has it, and None for anything else."""
    base = next((each for each in _PLAIN if is_a(item, each)), None)
    if base is None:
        return None
    return item if base is bool else base(*base.__getnewargs__(item))


def is_short(value: Any) -> bool:
    """Return whether `text_of` gives all of a plain value."""
    if isinstance(value, str | bytes):
        return len(value) <= _LONGEST_TEXT
    return not isinstance(value, int) or value.bit_length() <= 3 * _LONGEST_TEXT


def text_of(item: object) -> str:
    if is_a(item, enum.Enum):
        return f"{type_name(item)}.{plain(_attributes(item).get('_name_'))}"
    if (value := plain(item)) is not None:
        if is_short(value):
            return repr(value)
        return f"a number of {value.bit_length():,} bits" if isinstance(value, int) else f"{value[:_LONGEST_TEXT]!r}…"
    if item is None or _is_printable(type(item)):
        return repr(item)
    return f"{count_parts(item):,} item{'s' * (count_parts(item) != 1)}" if _collection(item) else ""


def _is_printable(kind: type) -> bool:
    """Return whether the type has no attributes to open, and prints itself without the program's help."""
    package = str(vars(type)["__module__"].__get__(kind)).partition(".")[0]
    return _name_of(kind) in _PRINTABLE.get(package, ())


def _collection(item: object) -> tuple[Any, Any] | None:
    """Return the built-in collection that holds the object's items, and its type."""
    if field := next(filter(None, (_WRAPPED.get(_name_of(each)) for each in _classes(type(item)))), None):
        item = _attributes(item).get(field)
    return next(((item, base) for base in _COLLECTIONS if is_a(item, base)), None)


def _slots(kind: type) -> list[tuple[str, Any]]:
    members = (each for table in _in_class(kind).maps if "__slots__" in table for each in table.items())
    return [(name, slot) for name, slot in members if type(slot) is MemberDescriptorType and name[:2] != "__"]


def _attributes(item: object) -> dict[str, object]:
    found: dict[str, Any] = {}
    for name, slot in _slots(type(item)):
        with suppress(AttributeError, TypeError):
            found[name] = slot.__get__(item)
    slot = _in_class(type(item)).get("__dict__", "")
    if type(slot) in _SLOT and is_a(table := slot.__get__(item), dict):
        found |= {name: each for name, each in list(dict.items(table)) if type(name) is str}
    for name in _MODULE_TABLES:
        if is_a(table := found.get(name, ""), dict):
            found |= {key: each for key, each in dict.items(table) if type(key) is str}
    return found


def _shown_attributes(item: object) -> dict[str, object]:
    """Return the attributes to list. Of a layer's dozens of private ones, only its weights are of interest."""
    found = {} if is_code(item) or plain(item) is not None or _is_printable(type(item)) else _attributes(item)
    is_layer = "_modules" in found or "_layers" in found
    private = {name: each for name, each in found.items() if name[:1] == "_" and name[:2] != "__"}
    public = {name: each for name, each in found.items() if name[:1] != "_"}
    return public | {name: each for name, each in private.items() if not is_layer or type_name(each) == "Variable"}


def count_parts(item: object) -> int:
    collection = _collection(item)
    return int(collection[1].__len__(collection[0])) if collection else len(_shown_attributes(item))


def parts_of(item: object, start: int = 0, stop: int | None = None) -> Iterator[Part]:
    if (collection := _collection(item)) is None:
        yield from itertools.islice(_named(_shown_attributes(item).items()), start, stop)
        return
    own, base = collection
    fields = _in_class(type(item)).get("_fields") if base is tuple else None
    items = list(itertools.islice(base.items(own) if base in _MAPPINGS else base.__iter__(own), start, stop))
    for place, each in enumerate(items, start):
        if base in _MAPPINGS:
            yield _entry(place, *each)
        elif type(fields) is tuple and place < len(fields) and type(fields[place]) is str:
            yield Part(fields[place], f".{fields[place]}", each)
        else:
            yield Part(str(place), f"[{place}]", each)


def _named(attributes: Iterable[tuple[str, object]]) -> Iterator[Part]:
    for place, (name, item) in enumerate(attributes):
        yield Part(name, f".{name}", item) if name.isidentifier() else _entry(place, name, item)._replace(name=name)


def _entry(place: int, key: object, item: object) -> Part:
    """Return a mapping's item. One whose key an expression cannot spell goes by its place."""
    name = text_of(key) or type_name(key)
    if type(key) is str and len(key) <= _LONGEST_TEXT and _SPELLED.fullmatch(key):
        return Part(name, f"['{key}']", item)
    return Part(name, f"[{key}]" if type(key) is int and abs(key) < 10**18 else f"[#{place}]", item)


def part_at(item: object, step: str) -> object:
    """Raise LookupError if there is none. A key may be written as an attribute, and the other way round."""
    key, collection = key_of(step), _collection(item)
    is_keyed = collection is not None and collection[1] in _MAPPINGS
    if step.startswith("[#") or (re.fullmatch(r"\[-?\d+\]", step) and not is_keyed and (collection or key[0] == "-")):
        numbered = count_parts(item) if collection else sum(map(str.isdigit, _attributes(item)))
        place = int(key.lstrip("#")) + numbered * (key[0] == "-")
        if not (collection or step[1] == "#"):
            return _attributes(item)[str(place)]
        if not 0 <= place < count_parts(item):
            raise LookupError(step)
        return next(parts_of(item, place, place + 1)).item
    named = parts_of(item) if is_keyed or (collection and "_fields" in _in_class(type(item))) else ()
    alike = [each for each in named if key_of(each.step) == key]
    if alike:
        return next((each for each in alike if each.step == step), alike[0]).item
    if key in (attributes := _attributes(item)):
        return attributes[key]
    found = _in_class(item if is_a(item, type) else type(item))[key]  # type: ignore[arg-type]
    if "__get__" in _in_class(type(found)) and not is_code(found):
        raise ValueError(f"{key} is a property, and reading it would run the program's code")
    return found
