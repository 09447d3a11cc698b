"""Settings as a run or an ensemble stores them, and whether a command repeats the one that stored them."""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from polarkit.errors import UserError
from polarkit.settings.fields import settings_of
from polarkit.settings.values import InMemory, listed_references

# The settings whose value may be a local path.
PATHS = ("data", "model", "teacher", "word_vectors", "extra_train", "unlabelled", "members", "fit_on")


def recorded(config: Any, *groups: type) -> dict[str, Any]:
    """The settings that decide the result, of the given groups or else of all, as JSON values."""
    settings = {name: own for group in groups or [config] for name, own in settings_of(group).items()}
    values = {name: getattr(config, name) for name, own in settings.items() if not own.incidental}
    values |= {name: without_local_path(values[name]) for name in PATHS if name in values}
    if values.get("backbone"):
        values["backbone"] = ",".join(map(without_local_path, listed_references(config.backbone)))
    return json.loads(json.dumps(values))


def without_local_path(value: Any) -> Any:
    """Records are shared, so a local path is cut to its last name."""
    if isinstance(value, InMemory):
        return "(in memory)"
    if isinstance(value, tuple):
        return [without_local_path(item) for item in value]
    if value and os.path.exists(path := os.path.expanduser(value)):
        return Path(os.path.abspath(path)).name
    return value


def left_at_default(config: Any) -> set[str]:
    return {name for name, own in settings_of(config).items() if getattr(config, name) == own.default}


def require_same(before: Mapping[str, Any], now: Mapping[str, Any], unstated: Collection[str], what: str) -> None:
    """Refuse settings that differ. "data" holds the data's fingerprint, if it is there.

    A setting that `before` lacks is newer than the work. It counts only if the user stated it, whatever it resolves to.
    """
    compared = [name for name in now if name in before or name not in unstated]
    differing = [name for name in compared if before.get(name) != now[name]]
    # Other differences mostly follow from another model's defaults.
    differing = ["model"] if "model" in differing else differing
    changes = [f"--{name} was {before.get(name)} and is now {now[name]}" for name in differing if name != "data"]
    if "data" in differing:
        changes.insert(0, "the data has changed, or a new release splits it otherwise")
    if changes:
        raise UserError(
            f"{what}, and since then {'; '.join(changes)}. Undo that, choose another --output_dir, "
            "or pass --overwrite_output_dir to start anew."
        )
