"""Validation of stored records and config files against pydantic schemas."""

# Importing pydantic takes about 0.1 s, which start-up must not wait for.
__lazy_modules__ = ["pydantic"]

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, cast

from pydantic import TypeAdapter, ValidationError

from timbrel.errors import Refused, format_truncated_list
from timbrel.utils.files import check_format_version, read_json

MAX_QUOTED_VALUE_CHARS = 60


def parse_record[Record](schema: type[Record], values: object, source: object) -> Record:
    """Validate decoded JSON `values` against `schema`, a pydantic model, dataclass or TypedDict.

    Raises `Refused` with a message that names `source`, the invalid keys and their values.
    """
    try:
        record: Record = _get_type_adapter(cast(type, schema)).validate_python(values)
    except ValidationError as error:
        descriptions = [_describe_error(details) for details in error.errors()]
        raise Refused(f"{source}: {format_truncated_list(descriptions)}.") from error
    return record


def read_record[Record](schema: type[Record], path: Path, format_version: int, source: object = None) -> Record:
    """Read a versioned JSON file and validate it against `schema`. Raises `Refused`, naming `source` or else `path`."""
    values = read_json(path)
    check_format_version(values, format_version, source or path)
    return parse_record(schema, values, f"{source or path} is damaged")


@cache
def _get_type_adapter(schema: type) -> TypeAdapter[Any]:
    return TypeAdapter(schema)


def _describe_error(details: Mapping[str, Any]) -> str:
    key = ".".join(map(str, details["loc"]))
    subject = f"“{key}”" if key else "the content"
    if details["type"] == "missing":
        return f"{subject} is missing"
    value = json.dumps(details["input"], ensure_ascii=False, default=str)[:MAX_QUOTED_VALUE_CHARS]
    requirement = details["msg"].removeprefix("Value error, ")
    return f"{subject} is {value} ({requirement[0].lower()}{requirement[1:]})"
