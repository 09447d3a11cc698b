"""How a setting is declared, and how a frozen configuration is made from Python keywords."""

import dataclasses
import difflib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from polarkit.errors import UserError
from polarkit.settings.values import boolean


@dataclass(frozen=True)
class Setting:
    """What a field of a configuration needs in order to be a flag and a keyword too."""

    default: Any
    parse: Callable[[Any], Any]
    help: str
    metavar: str | None
    # Flags that take no value, and what each sets the field to. A setting that has these has no other flag.
    switches: Mapping[str, Any]
    # Whether it only says where or how the work is done. It is then not recorded, and may change on resuming.
    incidental: bool


def setting(
    parse: Callable[[Any], Any],
    help: str = "",
    *,
    default: Any = None,
    metavar: str | None = None,
    switches: Mapping[str, Any] | None = None,
    incidental: bool = False,
) -> Any:
    """Declare a field. Its default must do what polarkit did before the field existed: older runs are taken so."""
    declared = Setting(default, parse, help, metavar, switches or {}, incidental)
    return dataclasses.field(default=default, metadata={"setting": declared})


def switch(help: str, **details: Any) -> Any:
    """Declare a field that is False unless its flag is given."""
    return setting(boolean, help, **{"default": False, **details})


def settings_of(config: Any) -> dict[str, Setting]:
    """Of a configuration or its class, by name."""
    # A subclass that only narrows a field's type does not undo its declaration.
    classes = reversed((config if isinstance(config, type) else type(config)).__mro__)
    fields = (field for own in classes if dataclasses.is_dataclass(own) for field in dataclasses.fields(own))
    return {field.name: field.metadata["setting"] for field in fields if field.metadata}


def from_keywords[Config](config_class: type[Config], keywords: Mapping[str, Any]) -> Config:
    """Check the keywords as flags are checked. None stands for a setting's default."""
    settings = settings_of(config_class)
    switches = {flag: (name, value) for name, own in settings.items() for flag, value in own.switches.items()}
    values: dict[str, Any] = {}
    set_by: dict[str, str] = {}
    for keyword, given in keywords.items():
        # A flag that is a word of Python's, such as --for, has a field with an underscore after it.
        keyword = f"{keyword}_" if f"{keyword}_" in settings else keyword
        if keyword not in settings and keyword not in switches:
            near = difflib.get_close_matches(keyword, [*settings, *switches], 1)
            advice = f"Did you mean `{near[0]}`?" if near else "The keywords are the names of the command's flags."
            raise UserError(f"There is no setting `{keyword}`. {advice}")
        if given is None:
            continue
        try:
            if keyword in settings:
                name, value = keyword, settings[keyword].parse(given)
            elif boolean(given):
                name, value = switches[keyword]
            else:
                continue
        except ValueError as error:
            raise UserError(f"`{keyword}`: {error}.") from None
        if name in values and values[name] != value:
            raise UserError(f"`{set_by[name]}` and `{keyword}` contradict each other. Give one.")
        values[name], set_by[name] = value, keyword
    return config_class(**values)


def takes_keywords_of[Function: Callable[..., Any]](config_class: type) -> Callable[[Function], Function]:
    """Spell out a function's `**settings` for `help()` and for completion in a notebook."""

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        *named, rest = signature.parameters.values()
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=own.default)
            for name, own in settings_of(config_class).items()
            if name not in signature.parameters
        ]
        function.__signature__ = signature.replace(parameters=[*named, *keywords, rest])
        return function

    return decorate
