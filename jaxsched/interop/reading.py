"""From a scheduler_config.json to a dict of well-typed options."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

MAX_BYTES = 64 * 2**20
"""The largest config. It has room for two million trained betas."""

Source = Mapping[str, Any] | str | os.PathLike[str]

_NAME = "scheduler_config.json"

# Options whose default, None, does not tell their type.
_OPTIONAL = {"sigma_min": 0.0, "sigma_max": 0.0, "shift_terminal": 0.0, "trained_betas": ()}
# Options that many configs never use, so that null is harmless until they do.
_NULLABLE = ("base_shift", "max_shift", "base_image_seq_len", "max_image_seq_len", "variance_type")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value == value


_TYPES: dict[type, tuple[str, Callable[[Any], bool]]] = {
    bool: ("true or false", lambda x: isinstance(x, int) and x in (0, 1)),
    int: ("a whole number", lambda x: _is_number(x) and x % 1 == 0),
    float: ("a number", _is_number),
    str: ("a string", lambda x: isinstance(x, str)),
    tuple: ("a list of numbers", lambda x: isinstance(x, list | tuple) and all(map(_is_number, x))),
}


def read(source: Source) -> tuple[str, dict[str, Any]]:
    """What to call the source in messages, and its entries."""
    if isinstance(source, Mapping):
        return "The config", dict(source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"Expected a dict, a {_NAME} or its folder, but got {type(source).__name__}."
        )
    path = Path(source)
    if path.is_dir():
        found = [file for file in (path / _NAME, path / "scheduler" / _NAME) if file.exists()]
        if not found:
            raise FileNotFoundError(f"{path} holds neither {_NAME} nor scheduler/{_NAME}.")
        path = found[0]
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Pass a {_NAME}, or its folder.")
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path} is over {MAX_BYTES >> 20} MiB, too large for a {_NAME}.")
    try:
        entries = json.loads(content, object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} {_fault(content, error)}") from None
    if not isinstance(entries, dict):
        raise ValueError(f"{path} holds a JSON {type(entries).__name__}, not an object of options.")
    return str(path), entries


def typed(key: str, value: Any, default: Any) -> Any:
    """``value``, if it has the type of the option's default."""
    like = _OPTIONAL.get(key, default)
    if like is None or (
        value is None and (default is None or isinstance(like, bool) or key in _NULLABLE)
    ):
        return value
    given: Any = np.asarray(value).tolist() if hasattr(value, "__array__") else value
    wanted, fits = _TYPES[type(like)]
    if not fits(given):
        raise ValueError(f"{key} is {given!r:.60}, but it must be {wanted}.")
    return int(given) if type(like) is int else given


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries and entries[key] != value:
            raise ValueError(f"{key!r} is given twice, as {entries[key]!r:.40} and {value!r:.40}")
        entries[key] = value
    return entries


def _fault(content: bytes, error: Exception) -> str:
    if b"git-lfs.github.com/spec" in content[:200]:
        return "is a Git LFS pointer, not the config itself. Run `git lfs pull`."
    if b"<<<<<<<" in content or b">>>>>>>" in content:
        return "holds merge conflict markers. Resolve the conflict."
    if not content.strip():
        return "is empty."
    if content.lstrip().startswith(b"<"):
        return "is a web page, not JSON. Download the raw file."
    return f"is not valid JSON: {error}."
