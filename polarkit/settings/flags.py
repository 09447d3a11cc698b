"""Command-line flags from a configuration's fields. This is the package's only use of argparse."""

import argparse
import inspect
from collections.abc import Callable, Collection
from typing import Any

from polarkit.settings import values
from polarkit.settings.fields import Setting, from_keywords, settings_of


def new_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def argument_type(parse: Callable[[Any], Any]) -> Callable[[str], Any]:
    """A parser from `values` as argparse's `type`, which would otherwise hide the reason for a refusal."""

    def converted(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return converted


def add_flags(
    parser: argparse.ArgumentParser,
    config_class: type,
    positional: Collection[str] = (),
    required: Collection[str] = (),
) -> None:
    """A group of flags for each class that the configuration inherits settings from."""
    remaining = settings_of(config_class)
    for group_class in config_class.__mro__:
        if "title" in vars(group_class):
            group = parser.add_argument_group(vars(group_class)["title"])
            for name in inspect.get_annotations(group_class):
                if name in remaining:
                    _add_flag(group, name, remaining.pop(name), name in positional, name in required)


def given_settings(args: argparse.Namespace, config_class: type) -> dict[str, Any]:
    """The parsed flags that belong to a configuration, as keywords."""
    return {name: getattr(args, name) for name in settings_of(config_class)}


def config_from[Config](args: argparse.Namespace, config_class: type[Config]) -> Config:
    return from_keywords(config_class, given_settings(args, config_class))


def _add_flag(group: Any, name: str, setting: Setting, positional: bool, required: bool) -> None:
    shown = {"default": setting.default, "help": setting.help}
    if setting.parse is values.boolean or setting.switches:
        for flag, value in (setting.switches or {name: True}).items():
            group.add_argument(f"--{flag}", dest=name, action="store_const", const=value, **shown)
        return
    flag = name if positional else f"--{name.removesuffix('_')}"
    shown |= {} if positional else {"dest": name, "required": required}
    if isinstance(setting.parse, values.OneOf):
        group.add_argument(flag, choices=setting.parse.choices(), **shown)
    elif setting.parse is values.sources:
        group.add_argument(flag, nargs="+", action="extend", metavar=setting.metavar, **shown | {"default": None})
    elif setting.parse is values.references:
        group.add_argument(flag, nargs="+", metavar=setting.metavar, **shown)
    else:
        group.add_argument(flag, type=argument_type(setting.parse), metavar=setting.metavar, **shown)
