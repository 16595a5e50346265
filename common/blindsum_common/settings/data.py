"""The `[data]` table of a job file: a filter on rows, and columns that are derived from others."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from pydantic import Field, model_validator

from blindsum_common.settings.columns import Column, Schema
from blindsum_common.settings.toml import Section

MAX_DERIVED = 200
MAX_CHARACTERS = 50_000


class Data(Section):
    """SQL expressions over one row. `tabular.reading.expressions` parses and evaluates them."""

    where: str | None = None
    derive: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.derive) > MAX_DERIVED:
            raise ValueError(f"derive is over the limit of {MAX_DERIVED} columns; remove some")
        if sum(map(len, [self.where or "", *self.derive, *self.derive.values()])) > MAX_CHARACTERS:
            raise ValueError(f"is over the limit of {MAX_CHARACTERS:,} characters; shorten it")
        return self

    @property
    def is_empty(self) -> bool:
        return self.where is None and not self.derive

    def followed_by(self, other: "Data") -> "Data":
        """Both sets of derivations, and the rows that pass both filters. Raises ValueError."""
        for name in self.derive.keys() & other.derive.keys():
            if self.derive[name] != other.derive[name]:
                raise ValueError(f"the model derives {name!r} in another way; give it a new name")
        where = self.where if other.where is None else other.where
        if self.where is not None and where != self.where:
            where = f"({other.where}\n) AND ({self.where}\n)"
        return Data(where=where, derive=self.derive | other.derive)


NO_DATA = Data()


@dataclass(frozen=True)
class DataSchema:
    """A schema with the `[data]` by which its rows are chosen and some of its columns are made."""

    base: Schema
    data: Data

    @property
    def columns(self) -> Mapping[str, Column]:
        return self.base.columns

    @property
    def target(self) -> str | None:
        return self.base.target

    @property
    def described(self) -> Mapping[str, Column]:
        return self.base.described


def data_of(schema: Schema) -> Data:
    """The `[data]` that a schema is read with."""
    return schema.data if isinstance(schema, DataSchema) else NO_DATA


def with_data(schema: Schema, data: Data) -> Schema:
    """The schema, read with `data` after any that it has already, such as a model's."""
    return schema if data.is_empty else DataSchema(schema, data_of(schema).followed_by(data))
