"""Bounded YAML parsing, for recipes, overrides and calibrations."""

from collections.abc import Callable, Mapping
from typing import Any

import yaml

from pc3d.core.errors import InputError

MAX_YAML_SIZE = 1_000_000  # characters, both as stored and with aliases expanded
MAX_YAML_DEPTH = 32
_MAX_INTEGER_LENGTH = 64  # characters; a longer literal is slow to convert and overflows a float

Constructor = Callable[[yaml.SafeLoader, Any], Any]


def load_yaml(content: bytes | str, source: object, constructors: Mapping[str, Constructor] | None = None) -> Any:
    """Parse the first document of `content`, or return None if it has none.

    Args:
        source: names the input in error messages.
        constructors: PyYAML constructors by full tag, such as "tag:yaml.org,2002:opencv-matrix".
    """
    if len(content) > MAX_YAML_SIZE:
        raise InputError(
            f"{source}: larger than the limit of {MAX_YAML_SIZE:,} characters of YAML; "
            "check that this is the intended file"
        )
    try:
        loader: Any = _BoundedLoader(content)
        loader.yaml_constructors = loader.yaml_constructors | dict(constructors or {})
        return loader.get_data()
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # the latter two: "\UFFFFFFFF"
        mark = getattr(error, "problem_mark", None)
        location = f" at line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or getattr(error, "reason", error)
        raise InputError(f"{source}: not valid YAML{location} ({cause}); correct it") from error


class _BoundedLoader(yaml.SafeLoader):
    """Checks the limits while composing, before an alias or a merge key is expanded."""

    def __init__(self, content: bytes | str) -> None:
        super().__init__(content)
        self.depth = self.max_depth = self.expanded_size = 0
        self.extents: dict[yaml.Node | None, tuple[int, int]] = {}  # expanded size and height

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            if node not in self.extents:
                raise _make_error("an alias refers to its own parent", event)
            self._add_node_size(*self.extents[node], event)
            return node
        start_size, outer_max_depth, self.max_depth = self.expanded_size, self.max_depth, 0
        self._add_node_size(1 + len(getattr(event, "value", "")), 1, event)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        if event.anchor:
            self.extents[node] = self.expanded_size - start_size, self.max_depth - self.depth
        self.max_depth = max(self.max_depth, outer_max_depth)
        return node

    def _add_node_size(self, size: int, height: int, event: yaml.Event) -> None:
        self.expanded_size += size
        self.max_depth = max(self.max_depth, self.depth + height)
        if self.max_depth > MAX_YAML_DEPTH:
            raise _make_error(f"nesting exceeds the limit of {MAX_YAML_DEPTH} levels", event)
        if self.expanded_size > MAX_YAML_SIZE:
            raise _make_error(f"aliases expand to over {MAX_YAML_SIZE:,} characters", event)

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        type_name = node.tag.rpartition(":")[2]
        if type_name == "int" and len(node.value) > _MAX_INTEGER_LENGTH:
            raise _make_error(f"an integer has over {_MAX_INTEGER_LENGTH} digits", node)
        try:
            return super().construct_object(node, deep)
        except (ValueError, ArithmeticError, LookupError, AttributeError, TypeError) as error:
            # PyYAML's constructors do not validate: 2024-13-45, `!!bool maybe`, `!!int ""`.
            raise _make_error(f"invalid {type_name}; if it is text, quote it", node) from error


def _make_error(problem: str, element: yaml.Event | yaml.Node) -> yaml.MarkedYAMLError:
    mark: Any = element.start_mark
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
