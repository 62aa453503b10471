"""How a flag is declared, and what is checked about it. The trainer turns these declarations into a command line."""

import inspect
import math
import sys
from dataclasses import MISSING, Field, field
from typing import Any, Literal, get_args, get_origin


class UserError(Exception):
    """A user's mistake. Its message names the cause and the way out, and a command prints it with no traceback."""


def flag(
    default: Any,
    help: str = "",
    least: float = 0,
    most: float = math.inf,
    inherited: bool = True,
    hidden: bool = False,
    before: Any = MISSING,
    needs: dict[str, list[Any]] | None = None,
) -> Any:
    """A dataclass field with its line for --help, and a number's range.

    --init-from takes it over if it is `inherited`. A `hidden` one is stored with a run, but cannot be typed. `before`
    is its value in runs that were stored before it existed, if that is not the default. It is refused unless each flag
    in `needs` has one of the values listed there, as in needs={"variant": ["skip"]}.
    """
    metadata = {"help": help, "least": least, "most": most, "inherited": inherited, "hidden": hidden, "before": before}
    metadata["needs"] = needs or {}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_declarations(cls: type) -> None:
    """A dataclass passes over `weight = 0.3` in silence. Commands have not begun yet, so this one exits by itself."""
    for name, value in vars(cls).items():
        is_constant = name.startswith("_") or name.isupper()
        is_method = hasattr(value, "__get__") or callable(value)
        if isinstance(value, tuple) and any(isinstance(item, Field) for item in value):
            sys.exit(f"error: the line of {cls.__name__}.{name} ends in a comma, which makes it a tuple; delete it")
        if name not in inspect.get_annotations(cls) and (isinstance(value, Field) or not (is_constant or is_method)):
            sys.exit(f"error: {cls.__name__}.{name} needs an annotation, as in `weight: float = 0.5`")


def check_value(f: Field[Any], annotation: Any, value: Any) -> None:
    """Refuses a number out of range, a choice that is not listed, and a string in place of a number or a switch."""
    if value is None:
        return
    options = get_args(annotation) if get_origin(annotation) is not Literal else ()  # of a union such as `int | None`
    kinds = [kind for kind in options or [annotation] if kind not in (type(None), ...)]
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    least, most = f.metadata.get("least", -math.inf), f.metadata.get("most", math.inf)
    if isinstance(value, tuple | list):
        least = least or -math.inf  # offsets and the like may be negative, unless a bound was given
    for item in value if isinstance(value, tuple | list) else [value]:
        if choices and item not in choices:
            raise UserError(f"{spelled(f.name)} must be one of {', '.join(map(str, choices))}, not {item!r}")
        if isinstance(item, str) and all(kind in (bool, int, float) for kind in kinds):
            raise UserError(f"{spelled(f.name)} must be of type {kinds[0].__name__}, not the string {item!r}")
        if isinstance(item, int | float) and not (math.isfinite(item) and least <= item <= most):
            limits = f"between {least} and {most}" if most < math.inf else f"finite and at least {least}"
            raise UserError(f"{spelled(f.name)} must be {limits}, not {item}")
