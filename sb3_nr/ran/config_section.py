"""Typed access to a gNB's parsed config, which records the keys that were read."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from sb3_nr._utils.errors import InputError


def parse_integer(value: Any) -> Any:
    """Convert a decimal or hexadecimal text, or a whole float, to an integer. Any other value is returned unchanged.

    :param value: A value of a parsed file.
    """
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str):
        try:
            return int(value, 16 if value.lower().startswith("0x") else 10)
        except ValueError:
            pass
    return value


class ConfigSection:
    """One mapping of a config. A key whose value is null counts as absent.

    :param values: The mapping.
    :param path: The location of the mapping in the config, for messages, such as `cell_cfg.pdsch`.
    """

    def __init__(self, values: Any, path: str = "") -> None:
        if not isinstance(values, Mapping):
            raise InputError(f"{path}: must be a mapping of keys to values, not {values!r:.60}")
        self.path = path
        self._values = {key: value for key, value in values.items() if value is not None}
        self._read_keys: set[str] = set()
        self._children: dict[str, list[ConfigSection]] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get_key_path(self, key: str) -> str:
        """Return the location of a key in the config.

        :param key: A key of this section.
        """
        return f"{self.path}.{key}" if self.path else key

    def get_value(self, key: str, default: Any = None) -> Any:
        """Return a key's value, and mark the key as read.

        :param key: The key.
        :param default: The result if the key is absent. With None, the key is required.
        """
        self._read_keys.add(key)
        value = self._values.get(key, default)
        if value is None:
            raise InputError(f"{self.get_key_path(key)}: is required")
        return value

    def get_integer(self, key: str, default: int | None = None, minimum: int = 0) -> int:
        """Return an integer, which the config may give as text.

        :param key: The key.
        :param default: As for `get_value`.
        :param minimum: The lowest valid value.
        """
        value = parse_integer(self.get_value(key, default))
        if not isinstance(value, int) or value < minimum:
            raise InputError(f"{self.get_key_path(key)}: must be an integer of at least {minimum}, not {value!r:.60}")
        return int(value)

    def get_float(self, key: str, default: float) -> float:
        """Return a finite number of at least 0, which the config may give as text.

        :param key: The key.
        :param default: The result if the key is absent.
        """
        value = self.get_value(key, default)
        try:
            number = float(value)
        except TypeError, ValueError:
            number = math.nan
        if not 0 <= number < math.inf:
            raise InputError(f"{self.get_key_path(key)}: must be a number of at least 0, not {value!r:.60}")
        return number

    def get_choice[Result](self, key: str, choices: Mapping[str, Result], default: str | None = None) -> Result:
        """Return the entry of `choices` that a key's value names, in any letter case.

        :param key: The key.
        :param choices: The result for each valid value, by its lower-case text.
        :param default: As for `get_value`.
        """
        value = parse_integer(self.get_value(key, default))
        if str(value).lower() not in choices:
            raise InputError(f"{self.get_key_path(key)}: must be one of {', '.join(choices)}, not {value!r:.60}")
        return choices[str(value).lower()]

    def get_sections(self, key: str) -> list[ConfigSection]:
        """Return the entries of a list of mappings. A single mapping counts as one entry, and an absent key as none.

        :param key: The key.
        """
        if key not in self._children:
            value = self.get_value(key, ())
            path = self.get_key_path(key)
            if isinstance(value, list | tuple):
                self._children[key] = [ConfigSection(entry, f"{path}[{index}]") for index, entry in enumerate(value)]
            else:
                self._children[key] = [ConfigSection(value, path)]
        return self._children[key]

    def get_section(self, key: str) -> ConfigSection:
        """Return the first entry of `get_sections`, or an empty section if there is none.

        :param key: The key.
        """
        return next(iter(self.get_sections(key)), ConfigSection({}, self.get_key_path(key)))

    def iterate_unread_keys(self) -> Iterator[str]:
        """Yield the keys that were not read, also those of nested sections, relative to this section."""
        for key in self._values:
            if key not in self._read_keys:
                yield str(key)
            for child in self._children.get(key, ()):
                yield from (f"{key}.{child_key}" for child_key in child.iterate_unread_keys())


def merge_configs(base: Any, overrides: Any) -> Any:
    """Merge two mappings at every depth. Any other value in `overrides`, such as a list, replaces that in `base`.

    :param base: The earlier value.
    :param overrides: The later value.
    """
    if not (isinstance(base, Mapping) and isinstance(overrides, Mapping)):
        return base if overrides is None else overrides
    return dict(base) | {key: merge_configs(base.get(key), value) for key, value in overrides.items()}
