"""Settings that users write, checked with one-line errors."""

import difflib
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from mitoray.errors import UsageError
from mitoray.storage import read_text


class Settings(BaseModel):
    """The base of all settings: frozen, and strict about unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        validate_default=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )

    def narrow[S: Settings](self, kind: type[S]) -> S:
        """Returns those of the settings that a base class has."""
        return kind(**self.model_dump(include=set(kind.model_fields)))


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, where PyYAML would keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value).lower()) in seen:
                line = key.start_mark.line + 1
                raise yaml.YAMLError(f"'{key.value}' is given a second time in line {line}")
            seen.add(name)
        return super().construct_mapping(node, deep)


class _TextLoader(_Loader):
    """Keeps values as they are written, so that the labels `no` and `01` stay what they are."""

    yaml_implicit_resolvers = {
        start: [(tag, form) for tag, form in resolvers if tag.endswith((":null", ":merge"))]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def parse_yaml(text: str, source: object, as_text: bool = False) -> Any:
    try:
        return yaml.load(text, _TextLoader if as_text else _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise UsageError(f"{source}: is not valid YAML ({cause}). Correct it.") from None


def read_mapping(path: Path, as_text: bool = False) -> dict[str, Any]:
    """Reads a YAML file of settings, with its top keys in lower case."""
    values = parse_yaml(read_text(path), path, as_text) or {}
    if not isinstance(values, dict):
        raise UsageError(f"{path}: holds no settings. Write one 'key: value' on each line.")
    return {str(key).lower(): value for key, value in values.items()}


def validate[S: Settings](kind: type[S], values: dict[str, Any], source: object) -> S:
    """Builds settings of `kind`, or raises a `UsageError` that names `source` and the key."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] != "extra_forbidden":
        cause = fault["msg"].removeprefix("Value error, ")
        given = "" if isinstance(fault["input"], dict) else f" cannot be {fault['input']!r}"
        subject = f"'{key}'{given}: " if key else ""
        raise UsageError(f"{source}: {subject}{cause}. Correct the setting.")
    known = _keys_at(kind, fault["loc"][:-1])
    close = difflib.get_close_matches(str(fault["loc"][-1]), known, n=1)
    guess = f"Did you mean '{close[0]}'? " if close else ""
    raise UsageError(f"{source}: unknown key '{key}'. {guess}Use one of: {', '.join(known)}.")


def _keys_at(kind: Any, location: tuple[int | str, ...]) -> list[str]:
    for step in location:
        if arguments := get_args(kind):  # a tuple's items, or a mapping's values
            kind = arguments[0 if isinstance(step, int) else 1]
        else:
            kind = kind.model_fields[step].annotation
    return [field.alias or name for name, field in kind.model_fields.items()]
