"""Check the types of the fields that bench reads from a model's config."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NoReturn

_JSON_TYPES = {str: "string", float: "decimal", bool: "boolean", list: "list", dict: "object"}


def count(config: Mapping[str, Any], name: str) -> int:
    """Return a size that the config must have."""
    value = config.get(name)
    if type(value) is not int or value < 1:
        _refuse(name, "a positive integer", value)
    return value


def optional_count(config: Mapping[str, Any], name: str) -> int:
    """Return a count that is 0 where the config has none."""
    value = config.get(name)
    if value is not None and (type(value) is not int or value < 0):
        _refuse(name, "an integer of at least 0", value)
    return value or 0


def optional_list(config: Mapping[str, Any], name: str, kind: type) -> list[Any]:
    """Return a list of integers or of strings, which is empty where the config has none."""
    value = config.get(name)
    is_right = isinstance(value, list) and all(type(entry) is kind for entry in value)
    if value is not None and not is_right:
        _refuse(name, f"a list of {_JSON_TYPES.get(kind, 'integer')}s", value)
    return value or []


def one_for_each_layer(config: Mapping[str, Any], name: str, kind: type, depth: int) -> list[Any]:
    """Return a list that the config must have."""
    if len(optional_list(config, name, kind)) != depth:
        _refuse(name, f"a list with an entry for each of the {depth} layers", config.get(name))
    return config[name]


def layer_ids(config: Mapping[str, Any], name: str) -> list[int]:
    """Return a list of the model's layers, which is empty where the config has none."""
    layers, depth = optional_list(config, name, int), count(config, "num_hidden_layers")
    if not all(0 <= layer < depth for layer in layers):
        _refuse(name, f"a list of layers from 0 to {depth - 1}", layers)
    return layers


def optional_object(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return a nested object, which is empty where the config has none."""
    value = config.get(name)
    if value is not None and not isinstance(value, dict):
        _refuse(name, "an object", value)
    return value or {}


def _refuse(name: str, expected: str, value: object) -> NoReturn:
    found = "missing" if value is None else json.dumps(value)
    if type(value) in _JSON_TYPES:
        found = f"the {_JSON_TYPES[type(value)]} {found}"
    raise ValueError(f"the config's {name} must be {expected}, but it is {found}")
