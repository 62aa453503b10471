"""How the fields of a dataclass become command-line flags, and how their values are checked."""

import argparse
import inspect
import math
import os
import reprlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import MISSING, Field, dataclass, field, fields
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Self, Union, get_args, get_origin, get_type_hints

import torch

from nanofuture.base.errors import UserError, whole_number

_SIMPLE = {bool: "True or False", int: "a whole number", float: "a number", str: "a string"}
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class _Unannotated:
    """Stands in for an annotation that was left out and cannot be told from the default."""


def flag(
    default: Any,
    help: str = "",
    least: float = 0,
    most: float = math.inf,
    inherited: bool = True,
    hidden: bool = False,
    before: Any = MISSING,
) -> Any:
    """A dataclass field with its line for --help, and a number's range.

    --init-from takes it over if it is `inherited`. A `hidden` one is stored with a run, but cannot be typed. `before`
    is its value in runs that were stored before it existed, if that is not the default.
    """
    metadata = {"help": help, "least": least, "most": most, "inherited": inherited, "hidden": hidden, "before": before}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


class _Sizing(type):
    def __call__(cls: Any, *args: Any, **flags: Any) -> Any:
        return super().__call__(**cls.with_size(dict(zip(cls.declared(), args)) | flags))


class Flags(metaclass=_Sizing):
    """The plumbing of `Config`. A subclass works without @dataclass, and a field without its annotation."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for base in cls.__bases__:
            if issubclass(base, Flags):
                complete(base)
        annotate(cls)

    def __post_init__(self) -> None:
        for f, kind in kinds(type(self)):
            setattr(self, f.name, checked(f, kind, getattr(self, f.name)))

    @classmethod
    def declared(cls) -> dict[str, Field[Any]]:
        return {f.name: f for f in fields(complete(cls))}

    @classmethod
    def sized(cls, **flags: Any) -> Self:
        """The constructor, as commands call it: a flag that this script lacks gets a one-line error."""
        if unknown := flags.keys() - cls.declared().keys():
            raise UserError(f"this objective has no {', '.join(map(spelled, sorted(unknown)))}")
        return cls(**flags)

    @classmethod
    def given(cls, flags: dict[str, Any]) -> dict[str, Any]:
        """Flags from Python, each in its own type as if it had been typed, or else a one-line error.

        The constructor refuses less, since it also takes what runs have stored and what `__post_init__` has computed.
        """
        known = {f.name: checked(f, kind, flags[f.name], strict=True) for f, kind in kinds(cls) if f.name in flags}
        return {name: plain(value) for name, value in (flags | known).items()}

    @staticmethod
    def require(condition: object, message: str) -> None:
        if not condition:
            raise UserError(message)


def spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_words(flags: dict[str, Any]) -> list[str]:
    """The command line that sets these flags. None stands for a flag that is left out."""
    words = []
    for name, value in flags.items():
        if isinstance(value, bool):
            words.append(spelled(name if value else f"no_{name}"))
        elif isinstance(value, tuple | list):
            words.append(f"{spelled(name)}={','.join(map(str, value))}")
        elif value is not None:
            words += [f"{spelled(name)}={value}"] if str(value).startswith("-") else [spelled(name), str(value)]
    return words


def annotate(cls: type) -> None:
    """Give `weight = 0.3` the annotation without which a dataclass passes it over. NAMES and _names stay constants."""
    own, missing = inspect.get_annotations(cls), {}
    inherited = get_type_hints(cls.__base__)
    for name, value in vars(cls).items():
        if name in own or (not isinstance(value, Field) and (name.startswith("_") or name.isupper())):
            continue
        default = _default(value) if isinstance(value, Field) else value
        simple = isinstance(default, tuple(_SIMPLE)) or (
            isinstance(default, tuple) and all(isinstance(item, (*_SIMPLE, Field)) for item in default)
        )
        if name in inherited and (simple or default is None or isinstance(value, Field)):
            missing[name] = inherited[name]
        elif simple or isinstance(value, Field):
            missing[name] = type(default) if simple or isinstance(default, list) else _Unannotated
    if missing:
        cls.__annotations__ = own | missing


def complete(cls: Any) -> Any:
    """Apply a forgotten @dataclass. Not while the class is being made: its own decorator may be about to run."""
    if "__dataclass_fields__" not in vars(cls) and inspect.get_annotations(cls):
        dataclass(cls)
    return cls


class Kind(NamedTuple):
    item: Any  # the type of a value, or of each item
    choices: tuple[Any, ...] | None = None
    container: type | None = None  # tuple or list, for a flag that takes several values
    length: int | None = None  # how many, if that is fixed
    others: tuple[Any, ...] = ()  # the other types of a union, which only Python can pass


def kinds(cls: Any) -> list[tuple[Field[Any], Kind]]:
    hints = get_type_hints(complete(cls))
    for f in fields(cls):
        if hints[f.name] is _Unannotated:
            raise UserError(f"{cls.__name__}.{f.name} needs an annotation, as in: {f.name}: float | None = ...")
        if isinstance(f.default, tuple) and any(isinstance(item, Field) for item in f.default):
            raise UserError(f"the line of {cls.__name__}.{f.name} ends in a comma, which makes it a tuple; delete it")
    return [(f, _kind(hints[f.name], _default(f))) for f in fields(cls)]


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
    return Kind(hint)


def plain(value: Any) -> Any:
    """A path, a number of numpy's or torch's, a device or a dtype, as the command line would have given it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, torch.device | torch.dtype):
        return str(value).removeprefix("torch.")
    if type(value) in (tuple, list):
        return type(value)(map(plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def checked(f: Field[Any], kind: Kind, value: Any, strict: bool = False) -> Any:
    """`value` in the field's own type, whether it was typed, passed from Python or read back from config.json."""
    if (value := plain(value)) is None:
        if strict and _default(f) is not None and NoneType not in kind.others and Any not in kind.others:
            raise UserError(f"{spelled(f.name)} cannot be None; leave it out for its default")
        return None
    if not kind.container:
        return _checked_item(f, kind, value, f.metadata.get("least", -math.inf), strict)
    if isinstance(value, str) and kind.item in (int, float) and not _is_allowed(f, kind, value):
        value = value.replace(",", " ").split()
    items = value if isinstance(value, tuple | list) else [value]
    if kind.length not in (None, len(items)):
        raise UserError(f"{spelled(f.name)} takes {kind.length} values, not {len(items)}")
    least = f.metadata.get("least") or -math.inf  # offsets and the like may be negative, unless a bound was given
    return kind.container(_checked_item(f, kind, item, least, strict) for item in items)


def _is_allowed(f: Field[Any], kind: Kind, value: Any) -> bool:
    """By the annotation, or by a default that does not fit its annotation."""
    return type(value) in (kind.item, *kind.others, type(_default(f))) or Any in kind.others


def _converted(item: type, value: Any) -> Any:
    """`value` as a bool, int, float or str, if it has one meaning as such. Otherwise None."""
    if item is bool:
        return _TRUTH.get(str(value).lower())
    if isinstance(value, str):
        with suppress(ValueError, argparse.ArgumentTypeError):
            return value if item is str else _reader(item)(value)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        if item is float:
            return value
        if item is int and value % 1 == 0:
            return int(value)
    return None


def _checked_item(f: Field[Any], kind: Kind, value: Any, least: float, strict: bool) -> Any:
    most = f.metadata.get("most", math.inf)
    is_path = isinstance(kind.item, type) and issubclass(kind.item, PurePath)
    item = str if is_path else kind.item
    if item in _SIMPLE and (strict or isinstance(value, str)) and not _is_allowed(f, kind, value):
        if (meant := _converted(item, value)) is None:
            raise UserError(f"{spelled(f.name)} must be {_SIMPLE[item]}, not {reprlib.repr(value)}")
        value = meant
    if kind.choices and value not in kind.choices:
        raise UserError(f"{spelled(f.name)} must be one of {', '.join(map(str, kind.choices))}, not {value!r}")
    if isinstance(value, int | float) and not (math.isfinite(value) and least <= value <= most):
        limits = f"between {least} and {most}" if most < math.inf else f"finite and at least {least}"
        raise UserError(f"{spelled(f.name)} must be {limits}, not {value}")
    if kind.item is int and isinstance(value, float) and value.is_integer():
        return int(value)
    return kind.item(value) if is_path else value


def add_flag(group: Any, f: Field[Any], kind: Kind, label: str) -> None:
    """Only a flag that was typed reaches the namespace, so that it alone overrides a size or a stored run."""
    default, how = _default(f), dict[str, Any](type=_reader(kind.item))
    how["metavar"] = "{" + ",".join(map(str, kind.choices)) + "}" if kind.choices else kind.item.__name__.upper()
    if kind.container:
        read = how["type"]
        how |= {"type": lambda word: [read(item) for item in word.split(",") if item], "action": _Joined, "nargs": "+"}
        how["type"].__name__ = kind.item.__name__  # for argparse's message
        default = default and " ".join(map(str, default if isinstance(default, tuple | list) else [default]))
    elif kind.item is bool:
        how = {"action": argparse.BooleanOptionalAction}
    text = f.metadata.get("help", "") + ("" if default is None else f" ({label}: {default})")
    group.add_argument(spelled(f.name), default=argparse.SUPPRESS, help=text.replace("%", "%%"), **how)


def _reader(item: Any) -> Callable[[str], Any]:
    """What reads one word. Some types would take any word and mean something else: set("25") is {"2", "5"}."""

    def refuse(word: str) -> None:
        raise argparse.ArgumentTypeError(f"a {item.__name__} cannot be typed; annotate it as a tuple, number or str")

    if (get_origin(item) or item) in (set, frozenset, dict, bool, tuple, list):
        return refuse
    return whole_number if item is int else item


class _Joined(argparse.Action):
    """`2 5` and `2,5` are the same two values."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, [item for word in values for item in word])
