"""Validated access to the sections of a model's config files."""

import json
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, Field, create_model

from timbrel.errors import Refused
from timbrel.utils.files import JsonObject
from timbrel.utils.validation import parse_record

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

# Both are strict, so they reject booleans and numeric strings.
PositiveInteger = Annotated[int, Field(strict=True, gt=0)]
FiniteNumber = Annotated[float, Field(strict=True, allow_inf_nan=False)]


@dataclass(frozen=True)
class ConfigSection:
    """A JSON object from a config file, with the file's path for error messages."""

    path: Path
    values: JsonObject

    def __getitem__(self, dotted_key: str) -> "ConfigSection":
        values = self.values
        for key in dotted_key.split("."):
            if not isinstance(values.get(key), dict):
                raise Refused(f"{self.path} has no “{dotted_key}” section.")
            values = values[key]
        return ConfigSection(self.path, values)

    def parse_numeric_fields[Config: DataclassInstance](self, config_class: type[Config], **overrides: Any) -> Config:
        """Build a dataclass of numbers from the keys that its fields name. Other keys are ignored.

        `int` fields are sizes, so they must be positive. Other fields must be finite.
        """
        record = parse_record(_create_numeric_schema(config_class), self.values | overrides, self.path)
        return config_class(**record.model_dump())

    def require_supported(self, key: str, supported_value: object) -> None:
        """Raise `Refused` if `key` has any other value, which would select a computation that is not implemented."""
        value = self.values.get(key, supported_value)
        if value != supported_value:
            raise Refused(f"{self.path}: “{key}” is {json.dumps(value)}, which Timbrel does not support.")


@cache
def _create_numeric_schema(config_class: type) -> type[BaseModel]:
    annotations: dict[str, Any] = {
        field.name: (PositiveInteger if field.type is int else FiniteNumber, ...) for field in fields(config_class)
    }
    return create_model(config_class.__name__, **annotations)
