"""Write a transformer or a probe as ONNX, with its tokenizer, label names, thresholds and a card that shows its use.

    python scripts/export.py runs/mine --output exported --int8

The result needs only onnxruntime and tokenizers.
In Python, `from polarkit.export import export` takes the same settings as keywords.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from polarkit.commands import command
from polarkit.errors import UserError, os_errors_as_user_errors
from polarkit.settings.config import ExportConfig
from polarkit.settings.fields import from_keywords, takes_keywords_of
from polarkit.settings.flags import add_flags, given_settings, new_parser


@takes_keywords_of(ExportConfig)
def export(run: Any, **settings: Any) -> Path:
    """Export a run, from a folder or the Hub, and return the folder `output`."""
    config = from_keywords(ExportConfig, {"run": run, **settings})
    if config.run is None or config.output is None:
        raise UserError("An export needs a run, and an `output` folder.")
    # Imported here, so that --help and a mistake in the flags get a quick answer.
    from polarkit.exporting import write_export

    with os_errors_as_user_errors():
        write_export(config.run, config.output, config.int8)
    return config.output


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    add_flags(parser, ExportConfig, positional=["run"], required=["output"])
    return parser.parse_args(argv)


@command
def main(argv: Sequence[str] | None = None) -> None:
    output = export(**given_settings(parse_args(argv), ExportConfig))
    print(f"Saved {output}. Its README.md shows how to run it.")


if __name__ == "__main__":
    main()
