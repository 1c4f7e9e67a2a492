"""Turns records into JSON values with named fields, and back, going by the records' type annotations.

A field that a file lacks takes its default, and one that no record has is ignored. To rename a recorded field,
keep its stored name with `msgspec.field(name=...)`.
"""

import ipaddress
import math
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin, get_type_hints

import msgspec

from ibexporter.model import counters
from ibexporter.model.counters import Counter
from ibexporter.model.hardware import Device, Link, PortInfo, Tables
from ibexporter.model.usage import Outsider, Owner, Usage, Watch
from ibexporter.model.workload import JobActivity, JobReading, Runtime

# The sampler hands over the same object until one of these changes, and the analysis relies on that.
# So each is stored once, and referred to by its number.
SHARED_RECORDS = (Device, PortInfo, Link, Tables, Usage, Watch, JobReading, JobActivity, Runtime)
_SHARED_TYPES = frozenset({*SHARED_RECORDS, Counter, Mapping[Counter, int], Mapping[int, Runtime]})
_SUBNET = ipaddress.IPv4Network | ipaddress.IPv6Network
# The kernel counts in 64 bits, and some counters are multiplied by their unit. This leaves room for that.
LARGEST_NUMBER = 1 << 96

_QUANTITIES = {quantity.metric: quantity for quantity in counters.QUANTITIES}


class StoredField(NamedTuple):
    attribute: str
    name: str  # in the file
    type: Any


class StoredCounter(msgspec.Struct, frozen=True):
    """A `Counter`, with its quantity named by its metric."""

    metric: str
    name: str
    index: str = ""
    scale: float = 1
    ceiling: int | None = None
    wraps: bool = False


def _stored_counter(counter: Counter) -> StoredCounter:
    return StoredCounter(
        counter.quantity.metric, counter.name, counter.index, counter.scale, counter.ceiling, counter.wraps
    )


# The analysis knows these by identity, so an equal copy would not do.
_KNOWN_COUNTERS = {
    _stored_counter(counter): counter
    for counter in (*counters.STANDARD.values(), counters.WIDE_TRANSMIT_WAIT)
}


@cache
def fields_of(kind: Any) -> tuple[StoredField, ...]:
    """The fields of a record or a named tuple. Any other type has none."""
    if get_origin(kind) or not isinstance(kind, type):
        return ()
    if issubclass(kind, msgspec.Struct):
        names = zip(kind.__struct_fields__, kind.__struct_encode_fields__, strict=True)
    else:
        attributes = getattr(kind, "_fields", ())
        names = zip(attributes, attributes, strict=True)
    return tuple(StoredField(attribute, name, get_type_hints(kind)[attribute]) for attribute, name in names)


@cache
def _parts(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    """A type's container and its arguments. `X | None` has the container None."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType) and NoneType in arguments:
        (other,) = (argument for argument in arguments if argument is not NoneType)
        return None, (other,)
    return origin or kind, arguments


def _item_types(kind: Any, length: int) -> Sequence[Any]:
    container, arguments = _parts(kind)
    is_fixed = container is tuple and arguments[-1] is not Ellipsis
    return arguments if is_fixed else arguments[:1] * length


class ValueEncoder:
    def __init__(self, define: Callable[[int, object], None]) -> None:
        """`define` is given each shared value and its number, before anything refers to it."""
        self._define = define
        # The objects are held, because Python would give their IDs to others.
        self._shared: dict[int, tuple[int, object]] = {}

    def encode(self, value: Any, kind: Any) -> object:
        if value is None or kind in (int, bool, str):
            return value
        if kind not in _SHARED_TYPES:
            return self._encode_in_full(value, kind)
        if id(value) not in self._shared:
            encoded = self._encode_in_full(value, kind)
            self._shared[id(value)] = len(self._shared), value
            self._define(len(self._shared) - 1, encoded)
        return self._shared[id(value)][0]

    def _encode_in_full(self, value: Any, kind: Any) -> object:
        if kind is float:
            return value if math.isfinite(value) else str(value)
        if fields := fields_of(kind):
            return {field.name: self.encode(getattr(value, field.attribute), field.type) for field in fields}
        if kind is bytes:
            return str(ipaddress.ip_address(value))
        if kind is Counter:
            return self.encode(_stored_counter(value), StoredCounter)
        if kind == _SUBNET:
            return str(value)
        if kind == Owner:
            return {"outsider": value.value} if isinstance(value, Outsider) else value
        container, arguments = _parts(kind)
        if container is None:
            return self.encode(value, arguments[0])
        if isinstance(value, Enum):
            return value.value
        if container in (dict, Mapping):
            key_type, item_type = arguments
            return {
                str(self.encode(key, key_type)): self.encode(item, item_type) for key, item in value.items()
            }
        items = sorted(value) if container is frozenset else value
        return [self.encode(*pair) for pair in zip(items, _item_types(kind, len(items)), strict=True)]


def _expect(value: object, kind: type) -> Any:
    if type(value) is not kind:
        raise ValueError(f"expected {kind.__name__}, got {type(value).__name__}")
    return value


def _number(value: Any, kind: type) -> Any:
    if kind is float and value in ("inf", "-inf"):
        return float(value)
    if type(value) not in (int, kind):
        raise ValueError(f"expected {kind.__name__}, got {type(value).__name__}")
    if abs(value) > LARGEST_NUMBER:
        raise ValueError("a number is too large")
    return value


class ValueDecoder:
    """Raises ValueError for a value that does not fit its type."""

    def __init__(self) -> None:
        # A shared value's type is known only once something refers to it.
        self._undecoded: dict[int, object] = {}
        self._shared: dict[tuple[int, Any], object] = {}

    def define(self, number: object, value: object) -> None:
        self._undecoded[_expect(number, int)] = value

    def decode(self, value: Any, kind: Any) -> Any:
        if kind in (int, float):
            return _number(value, kind)
        if kind in (bool, str):
            return _expect(value, kind)
        if kind not in _SHARED_TYPES:
            return self._decode_in_full(value, kind)
        number = _expect(value, int)
        if (number, kind) not in self._shared:
            if number not in self._undecoded:
                raise ValueError(f"shared value {number} is missing")
            self._shared[number, kind] = self._decode_in_full(self._undecoded.pop(number), kind)
        return self._shared[number, kind]

    def _decode_in_full(self, value: Any, kind: Any) -> Any:
        if fields_of(kind):
            return self._decode_record(_expect(value, dict), kind)
        if kind is bytes:
            return ipaddress.ip_address(_expect(value, str)).packed
        if kind is Counter:
            return _counter(self.decode(value, StoredCounter))
        if kind == _SUBNET:
            return ipaddress.ip_network(_expect(value, str))
        if kind == Owner:
            return Outsider(value.get("outsider")) if isinstance(value, dict) else _expect(value, str)
        container, arguments = _parts(kind)
        if container is None:
            return None if value is None else self.decode(value, arguments[0])
        if issubclass(container, Enum):
            return container(value)
        if container in (dict, Mapping):
            key_type, item_type = arguments
            return {
                self.decode(int(key) if key_type in (int, Counter) else key, key_type): self.decode(
                    item, item_type
                )
                for key, item in _expect(value, dict).items()
            }
        types = _item_types(kind, len(_expect(value, list)))
        if len(types) != len(value):
            raise ValueError(f"expected {len(types)} items, got {len(value)}")
        items = [self.decode(*pair) for pair in zip(value, types, strict=True)]
        return items if container is Sequence else container(items)

    def _decode_record(self, stored: Mapping[str, object], kind: Any) -> Any:
        arguments = {}
        for field in fields_of(kind):
            if field.name in stored:
                try:
                    arguments[field.attribute] = self.decode(stored[field.name], field.type)
                except ValueError as error:
                    raise ValueError(f"{field.name}: {error}") from None
        try:
            return kind(**arguments)
        except TypeError as error:  # A field that has no default is missing.
            raise ValueError(str(error)) from None


def _counter(stored: StoredCounter) -> Counter:
    if stored.metric not in _QUANTITIES:
        raise ValueError(f"this release has no metric {stored.metric[:80]!r}")
    return _KNOWN_COUNTERS.get(stored) or Counter(
        _QUANTITIES[stored.metric], stored.name, stored.index, stored.scale, stored.ceiling, stored.wraps
    )
