"""From the fields of a Config to a command line, and from typed, passed or stored values to each field's own type."""

import argparse
import os
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import MISSING, Field
from functools import partial
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, NoReturn, Union, get_args, get_origin, get_type_hints

import torch

from nanofuture.config import SIZES, Config
from nanofuture.flags import UserError, check_value, spelled

HEADINGS = {  # of --help's groups, by the first field of each in Config
    "size": "the run", "data": "the data", "layers": "the model", "steps": "the optimizer",
    "init_from": "starting from a trained model", "device": "the device and its memory",
    "log_every": "logging and saving",
}  # fmt: skip
REPEATED = ("prompt_field", "answer_field")  # typed once for each value, since a value may hold a comma
_SIMPLE = {bool: "True or False", int: "a whole number", float: "a number", str: "a string", Path: "a path"}
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def whole_number(word: str) -> int:
    """10000, 10_000 or 1e4."""
    with suppress(ValueError):
        return int(word)
    with suppress(ValueError):
        if float(word).is_integer():
            return int(float(word))
    raise argparse.ArgumentTypeError(f"{word!r} is not a whole number")


class Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **options: Any) -> None:
        # Without allow_abbrev=False, a new flag could break a command that worked.
        options |= {"allow_abbrev": False, "formatter_class": argparse.RawDescriptionHelpFormatter}
        super().__init__(*args, **options)
        self.register("type", int, whole_number)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see --help")


class Kind(NamedTuple):
    """What a field's annotation allows."""

    item: Any  # the type of a value, or of each item
    choices: tuple[Any, ...] | None = None
    container: type | None = None  # tuple or list, for a flag that takes several values
    length: int | None = None  # how many, if that is fixed
    others: tuple[Any, ...] = ()  # the other types of a union, which only Python can pass


def kinds(config: type[Config]) -> list[tuple[Field[Any], Kind]]:
    hints = get_type_hints(config)
    return [(f, _kind(hints[name], _default(f))) for name, f in config.declared().items()]


def _default(f: Field[Any]) -> Any:
    return f.default if f.default_factory is MISSING else f.default_factory()


def _kind(hint: Any, default: Any) -> Kind:
    origin, parts = get_origin(hint) or hint, get_args(hint)
    if origin in (Union, UnionType):
        kind = _kind(float if float in parts else next(part for part in parts if part is not NoneType), default)
        members = [_kind(part, None) for part in parts]
        return kind._replace(others=(*kind.others, *(member.container or member.item for member in members)))
    if origin is Literal:
        return Kind(type(parts[0]), parts, others=tuple(map(type, parts)))
    if origin in (tuple, list, Sequence):
        item = _kind(parts[0] if parts else type(default[0]) if default else str, None)
        count = len(parts) if origin is tuple and parts and ... not in parts else None
        others = (*item.others, *parts, *map(type, default if isinstance(default, tuple | list) else ()))
        container = list if origin is list else tuple
        return Kind(float if float in parts else item.item, item.choices, container, count, others)
    if hint is Any:
        return Kind(hint if default is None else type(default), others=(Any,))
    return Kind(origin)


def flag_parser(config: type[Config], **options: Any) -> Parser:
    """Only a flag that was typed reaches the namespace, so that it alone overrides a size or a stored run."""
    parser, own_flags = Parser(**options), config.own_flags()
    own = group = parser.add_argument_group("this objective")
    for f, kind in kinds(config):
        if f.name in HEADINGS:
            group = parser.add_argument_group(HEADINGS[f.name])
        if not f.metadata.get("hidden"):
            _add_flag(own if f.name in own_flags else group, f, kind)
    return parser


def _add_flag(group: Any, f: Field[Any], kind: Kind) -> None:
    default, how = _default(f), dict[str, Any](type=partial(_converted, f, kind))
    how["metavar"] = "{" + ",".join(map(str, kind.choices)) + "}" if kind.choices else kind.item.__name__.upper()
    if kind.container:
        how |= {"action": _Joined, "nargs": "+", "type": str}
        default = default and " ".join(map(str, default if isinstance(default, tuple | list) else [default]))
    elif f.name in REPEATED:
        how["action"] = "append"
    elif kind.item is bool:
        how = {"action": argparse.BooleanOptionalAction}
    label = "tiny" if any(f.name in size for size in SIZES.values()) else "default"
    text = (f"with {needed(f)}: " if needed(f) else "") + f.metadata.get("help", "")
    text += "" if default is None else f" ({label}: {default})"
    group.add_argument(spelled(f.name), default=argparse.SUPPRESS, help=text.replace("%", "%%"), **how)


def needed(f: Field[Any]) -> str:
    """The flags without which this one has no effect, as they would be typed."""
    needs = f.metadata.get("needs", {})
    return " and ".join(" or ".join(" ".join(as_words({name: x})) for x in values) for name, values in needs.items())


class _Joined(argparse.Action):
    """`2 5` and `2,5` are the same two values. `in_own_types` converts them."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, [item for word in values for item in word.split(",") if item])


def as_words(flags: dict[str, Any]) -> list[str]:
    """The command line that sets these flags. None stands for a flag that is left out."""
    words = []
    for name, value in flags.items():
        if isinstance(value, bool):
            words.append(spelled(name if value else f"no_{name}"))
        elif isinstance(value, list) and name in REPEATED:
            words += [f"{spelled(name)}={item}" for item in value]
        elif isinstance(value, tuple | list):
            words.append(f"{spelled(name)}={','.join(map(str, value))}")
        elif value is not None:
            words += [f"{spelled(name)}={value}"] if str(value).startswith("-") else [spelled(name), str(value)]
    return words


def plain(value: Any) -> Any:
    """A path, a number of numpy's or torch's, a device or a dtype, as the command line would have given it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, torch.device | torch.dtype):
        return str(value).removeprefix("torch.")
    if type(value) in (tuple, list):
        return type(value)(map(plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def in_own_types(config: type[Config], flags: dict[str, Any], stored: bool = False) -> dict[str, Any]:
    """Each flag as its annotation has it, or else a one-line error. Of `stored` ones, only JSON's losses are undone."""
    if unknown := flags.keys() - config.declared().keys():
        raise UserError(f"this objective has no {', '.join(map(spelled, sorted(unknown)))}")
    return flags | {f.name: _own(f, kind, plain(flags[f.name]), stored) for f, kind in kinds(config) if f.name in flags}


def _own(f: Field[Any], kind: Kind, value: Any, stored: bool) -> Any:
    if value is None or not kind.container:
        value = _converted(f, kind, value, stored)
    else:
        if isinstance(value, str) and str not in (kind.item, *kind.others):
            value = value.replace(",", " ").split()
        items = value if isinstance(value, tuple | list) else [value]
        value = kind.container(_converted(f, kind, item, stored) for item in items)
        Config.require(kind.length in (None, len(value)), f"{spelled(f.name)} takes {kind.length} values")
    check_value(f, Literal[kind.choices] if kind.choices else Any, value)
    return value


def _converted(f: Field[Any], kind: Kind, value: Any, stored: bool = False) -> Any:
    """One value. A string is read as a typed word is, and so is a number of another type than the flag's."""
    allowed = (kind.item, *kind.others, type(_default(f)))  # a default may not fit its own annotation
    fits = stored or type(value) in allowed or Any in allowed
    if stored and kind.item is not Path and (str in allowed or Any in allowed):  # a stored "4" was meant as a string
        return value
    readers = {bool: lambda word: _TRUTH[word.lower()], int: whole_number, float: float, str: str, Path: Path}
    if isinstance(value, str) or (not fits and kind.item in (bool, int, float)):
        with suppress(KeyError, ValueError, argparse.ArgumentTypeError):
            return readers[kind.item](str(value))  # type: ignore[operator]
    wanted = _SIMPLE.get(kind.item, f"a {kind.item.__name__}, passed from Python")
    Config.require(fits, f"{spelled(f.name)} must be {wanted}, not {reprlib.repr(value)}")
    return value
