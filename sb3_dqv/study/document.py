"""A study file's YAML as plain data, with nothing ambiguous or oversized in it."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000  # with aliases expanded


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            name = str(key.value).lower()
            if name in seen and name != "<<":  # YAML would silently keep the last
                raise ValueError(f"The key {key.value!r} appears twice (line {key.start_mark.line + 1}).")
            seen.add(name)
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)  # a date in a name stays text


def _check_size(root: yaml.Node) -> None:
    pending = [root]
    for _ in range(MAX_VALUES):
        node = pending.pop()
        if isinstance(node, yaml.MappingNode):
            pending.extend(value for _, value in node.value)
        elif isinstance(node, yaml.SequenceNode):
            pending.extend(node.value)
        if not pending:
            return
    raise ValueError(f"The file holds more than {MAX_VALUES:,} values, which is the limit.")


def read_document(path: Path) -> Any:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"The file is larger than {MAX_BYTES:,} bytes, which is the limit.")
    try:
        loader = _Loader(path.read_bytes())
        if (root := loader.get_single_node()) is None:
            raise ValueError("The file is empty.")
        _check_size(root)
        return loader.construct_document(root)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"This is not valid YAML: {error}") from error
