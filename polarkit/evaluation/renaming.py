"""--rename: scoring a model's label against a gold column of another name."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

from polarkit.data.tables import Table, canonical, listing
from polarkit.errors import UserError

# A label's columns in a prediction table or a probability dataset.
PREFIXES = ("", "prob_", "pred_")


def parse_renames(pairs: Sequence[str]) -> dict[str, str]:
    """From each of the model's names to the gold's."""
    renames = {}
    for pair in pairs:
        old, _, new = (part.strip() for part in pair.partition("="))
        if not (old and new):
            raise UserError(f"--rename {pair}: write the model's label, =, and the gold's, as in sexist=hate.")
        renames[old] = new
    if any(len(set(map(canonical, side))) < len(pairs) for side in (renames, renames.values())):
        raise UserError(f"--rename uses a name twice: {listing(pairs)}. Pair each label with one other.")
    return renames


def renamed(tables: Sequence[Table], renames: Mapping[str, str], source: object) -> list[Table]:
    for old in renames:
        if tables and not any(table.find(prefix + old) for table in tables for prefix in PREFIXES):
            raise UserError(
                f"{source} has no label {old!r}. Its columns are: {listing(tables[0].header)}. "
                "In --rename, the model's label comes first, and the gold's after the =."
            )
    wanted = {canonical(prefix + old): prefix + new for old, new in renames.items() for prefix in PREFIXES}
    taken = set(map(canonical, wanted.values()))

    def new_name(column: str) -> str:
        # One that has the new name already is likely the gold itself, carried along. predict.py names such ones so too.
        return wanted.get(canonical(column), f"input_{column}" if canonical(column) in taken else column)

    def with_new_names(table: Table) -> Table:
        class_names = {new_name(column): own for column, own in table.class_names.items()}
        return replace(table, header=list(map(new_name, table.header)), class_names=class_names)

    return list(map(with_new_names, tables))


def model_labels(table: Table) -> list[str]:
    """The labels that a table has probabilities for."""
    return [column.removeprefix("prob_") for column in table.header if column.startswith("prob_")]


def rename_advice(table: Table, label: str, gold_labels: Sequence[str]) -> str:
    """For a gold label that the table lacks. The example names the model's label where only one is left to choose."""
    spare = [own for own in model_labels(table) if canonical(own) not in map(canonical, gold_labels)]
    example = shlex.quote(f"{spare[0] if len(spare) == 1 else 'NAME'}={label}")
    choices = f", where NAME is one of: {listing(spare)}" if len(spare) > 1 else ""
    return f"If the model has another name for {label!r}, pass --rename {example}{choices}."
