"""Reads a YAML file into typed settings, or says in one line what is wrong with it."""

import difflib
import re
from typing import Any, TypeVar

import msgspec
import yaml

from ibexporter.errors import UsageError

Settings = TypeVar("Settings", bound=msgspec.Struct)

# Real files are a few kilobytes. These limits stop a wrong path, or aliases that expand, from filling the memory.
LARGEST_FILE_BYTES = 1 << 20
MOST_VALUES = 100_000


class _Loader(yaml.BaseLoader):
    """Keeps every scalar as text, so that the type it is meant for decides what `007` or `no` means."""

    def check_printable(self, data: str) -> None:
        # A non-breaking space, pasted from a web page, would silently become part of a value.
        if match := re.search("^[^#\n]*\xa0", data, re.MULTILINE):
            line = data.count("\n", 0, match.start()) + 1
            raise ValueError(f"line {line}: a non-breaking space; replace it with an ordinary one")
        super().check_printable(data)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def load(path: str, kind: type[Settings]) -> Settings:
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST_FILE_BYTES + 1)
        if len(data) > LARGEST_FILE_BYTES:
            raise UsageError(f"{path}: larger than the limit of 1 MiB")
        documents = [document for document in yaml.load_all(data, _Loader) if document]
        if len(documents) > 1:
            raise UsageError(f"{path}: holds {len(documents)} YAML documents; only one is allowed")
        plain = _Tidier().tidy(documents[0] if documents else {}, msgspec.inspect.type_info(kind), "")
        return msgspec.convert(plain, kind, strict=False)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = "; indent with spaces" if "'\\t'" in str(error.problem) else ""
        raise UsageError(f"{path}: {line}{error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{path}: {str(error).splitlines()[0]}; save the file as UTF-8") from None
    except RecursionError:
        raise UsageError(f"{path}: nested too deeply") from None
    except (msgspec.ValidationError, ValueError) as error:
        message, _, place = str(error).partition(" - at `$.")
        raise UsageError(f"{path}: {place.rstrip('`')}{': ' if place else ''}{message}") from None


class _Tidier:
    """Accepts what people write: an empty value for the default, one item for a list, `yes` for true."""

    def __init__(self) -> None:
        self._values_left = MOST_VALUES

    def tidy(self, value: Any, expected: msgspec.inspect.Type, place: str) -> Any:
        self._values_left -= 1
        if self._values_left < 0:
            raise ValueError(f"more than the limit of {MOST_VALUES} values")
        if isinstance(expected, msgspec.inspect.StructType) and isinstance(value, dict):
            return self._tidy_section(value, expected, place)
        if isinstance(expected, msgspec.inspect.VarTupleType) and not isinstance(value, dict):
            if isinstance(value, str) and re.fullmatch(r"[\w.-]+(,? +[\w.-]+|,[\w.-]+)+", value):
                raise ValueError(f"{place}: write several values as a list: [a, b]")
            return [
                self.tidy(item, expected.item_type, place)
                for item in (value if isinstance(value, list) else [value])
            ]
        if isinstance(expected, msgspec.inspect.BoolType) and isinstance(value, str):
            return yaml.SafeLoader.bool_values.get(value.lower(), value)
        if isinstance(expected, msgspec.inspect.FloatType | msgspec.inspect.IntType) and isinstance(
            value, str
        ):
            try:
                return float(value) if isinstance(expected, msgspec.inspect.FloatType) else int(value)
            except ValueError:
                whole = " whole" if isinstance(expected, msgspec.inspect.IntType) else ""
                raise ValueError(f"{place}: expected a plain{whole} number, got {value[:40]!r}") from None
        return value

    def _tidy_section(
        self, values: dict[str, Any], expected: msgspec.inspect.StructType, place: str
    ) -> dict[str, Any]:
        fields = {field.encode_name: field.type for field in expected.fields}
        tidied = {}
        for key, value in values.items():
            path = f"{place}.{key}" if place else key
            if key not in fields:
                close = difflib.get_close_matches(key.lower()[:100], fields, n=1)
                advice = f"did you mean {close[0]!r}?" if close else f"the keys here are {', '.join(fields)}"
                raise ValueError(f"unknown key {path[:100]!r}; {advice}")
            if value not in ("", "~", "null", "Null", "NULL"):
                tidied[key] = self.tidy(value, fields[key], path)
        return tidied
