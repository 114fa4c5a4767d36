"""Settings as they are given: in a YAML file, or by `--set`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from raybat.errors import RaybatError, brief

MOST_DEPTH = 3  # the file, a key's list or range, and the values in that
MOST_CHARACTERS = 1000


def _fault(problem: str, where: Any) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)


class _FlatLoader(yaml.SafeLoader):
    """Refuses what PyYAML accepts in silence or at great cost: a key given twice, and nests of lists or aliases."""

    depth = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event = self.peek_event()
        self.depth += 1
        node = super().compose_node(parent, index) if self.depth <= MOST_DEPTH else None
        is_key = isinstance(parent, yaml.MappingNode) and index is None
        if (is_key or self.depth >= MOST_DEPTH) and not isinstance(node, yaml.ScalarNode):
            raise _fault("this is nested too deeply for a setting", event)
        if isinstance(node, yaml.ScalarNode) and len(node.value) > MOST_CHARACTERS:
            raise _fault(f"'{brief(node.value)}' is too long", event)
        self.depth -= 1
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep=True)
        except ValueError, LookupError, AttributeError, TypeError:  # as for the date 2024-13-45, or `!!bool x`
            raise _fault(f"this is no valid {brief(node.tag.rpartition(':')[2])}", node) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = key_node.value.strip().lower()
            if key in mapping:
                raise _fault(f"'{brief(key)}' is given twice", key_node)
            mapping[key] = self.construct_object(value_node)
        return mapping


def read_yaml(path: str | Path) -> dict[str, Any]:
    """A YAML file of `key: value` lines. Keys are read in any letter case."""
    try:
        content = yaml.load(Path(os.path.expanduser(path)).read_bytes(), _FlatLoader)
    except OSError as error:
        raise RaybatError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise RaybatError(f"{path}, line {line}: {brief(error.problem, 200)}.") from None
    except yaml.YAMLError:
        raise RaybatError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not isinstance(content, dict | None):
        raise RaybatError(f"{path} must hold lines of 'key: value', with a space after the colon.")
    return content or {}


def gather(config_file: str | Path | None, assignments: Iterable[str]) -> dict[str, Any]:
    """The values of `--config`, overridden by those of `--set`."""
    values = read_yaml(config_file) if config_file else {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise RaybatError(f"--set {brief(assignment)}: write it as KEY=VALUE.")
        values[key.strip().lower()] = value.strip()
    return values
