"""The base class of everything that users write in a scenario."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationInfo


def _resolve_csv_path(path: Any, info: ValidationInfo) -> Path | None:
    if path is None:
        return None
    if not isinstance(path, str | Path) or not path:
        raise ValueError(f"must be the path of a CSV file, not {path!r:.60}")
    directory = Path((info.context or {}).get("directory") or ".")
    return (directory / Path(path).expanduser()).absolute()


OptionalCsvPath = Annotated[Path | None, BeforeValidator(_resolve_csv_path)]
"""A field whose relative path is resolved against the directory of the scenario file."""


class StrictModel(BaseModel):
    """A frozen pydantic model that rejects unknown keys, type coercion and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a validated copy. pydantic's method accepts any update, and keeps values cached for the old fields.

        :param update: New values by field name.
        :param deep: Unused, since the model is frozen.
        """
        return self.model_validate({name: getattr(self, name) for name in self.model_fields_set} | dict(update or {}))

    def apply_defaults(self, **defaults: Any) -> Self:
        """Return a copy with defaults that depend on keys outside the model. They stay out of `model_fields_set`.

        :param defaults: Valid values by field name. A field that was given a value other than None keeps it.
        """
        given = {name: getattr(self, name) for name in self.model_fields_set if getattr(self, name) is not None}
        return self.model_construct(set(given), **defaults | given)

    def require_defaults(self, field_names: Iterable[str], reason: str) -> None:
        """Raise a ValueError if a field that would have no effect differs from its default.

        :param field_names: The fields to check.
        :param reason: The rest of the message, after the field's name.
        """
        for name in field_names:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} {reason}")
