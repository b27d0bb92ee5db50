"""The YAML of a study or of zoo entries as plain data, with nothing ambiguous or oversized in it, and that data as JSON."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000  # with aliases expanded
PAIRS = ":pairs:"
COUNTS = ("steps", "size", "starts", "interval", "freq", "every", "episodes")  # how the names of large counts end
GROUPED = re.compile(r"[1-9]\d{0,2}\.000")


class Loader(yaml.SafeLoader):
    """Reads ``1e-5`` and ``None`` as Python does, at any depth. YAML 1.1 would hand both on as text."""


Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), None)
Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("None$"), None)


def _check_count(name: str, node: yaml.Node) -> None:
    for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        if isinstance(item, yaml.ScalarNode) and GROUPED.fullmatch(item.value):
            readings = f"{item.value.removesuffix('.000')} or {item.value.replace('.', '')}"
            raise ValueError(
                f"{name}: {item.value} may mean {readings} (line {item.start_mark.line + 1}). Write one of those."
            )


def _check(root: yaml.Node, spelling: Callable[[str], str]) -> None:
    pending = [root]
    for _ in range(MAX_VALUES):
        node = pending.pop()
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if (name := spelling(str(key.value))) in seen and name != "<<":  # YAML would silently keep the last
                    raise ValueError(f"The key {key.value!r} appears twice (line {key.start_mark.line + 1}).")
                if name.endswith(COUNTS):
                    _check_count(name, value)
                seen.add(name)
                pending.append(value)
        elif isinstance(node, yaml.SequenceNode):
            pending.extend(node.value)
        if not pending:
            return
    raise ValueError(f"The file holds more than {MAX_VALUES:,} values, which is the limit.")


def read_document(path: Path, loader_class: type[Loader] = Loader, spelling: Callable[[str], str] = str) -> Any:
    """:param spelling: Keys that it makes equal count as the same key"""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"The file is larger than {MAX_BYTES:,} bytes, which is the limit.")
    try:
        loader = loader_class(path.read_bytes())
        if (root := loader.get_single_node()) is None:
            raise ValueError("The file is empty.")
        _check(root, spelling)
        return loader.construct_document(root)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"This is not valid YAML: {error}") from error


def for_json(value: Any) -> Any:
    """JSON turns every key into text, so a mapping with other keys is written as a list of pairs."""
    if isinstance(value, dict):
        if all(isinstance(key, str) for key in value):
            return {key: for_json(entry) for key, entry in value.items()}
        return {PAIRS: [[key, for_json(entry)] for key, entry in value.items()]}
    return [for_json(entry) for entry in value] if isinstance(value, list | tuple) else value


def from_json(text: str | bytes) -> Any:
    """What :func:`for_json` was given."""
    return json.loads(text, object_hook=lambda mapping: dict(mapping[PAIRS]) if mapping.keys() == {PAIRS} else mapping)
