"""Translate training rows, keeping their labels, for train.py's --extra_train.

python scripts/translate.py --task polartype --languages eng --model google-t5/t5-small \\
    --target_language deu --output german.jsonl
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from polarkit.commands import command
from polarkit.data.posts import Posts
from polarkit.errors import UserError
from polarkit.settings.config import DataOptions
from polarkit.settings.flags import add_flags, argument_type, config_from, new_parser
from polarkit.settings.values import COUNT
from polarkit.tasks import Task


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    flag = parser.add_argument
    flag("--model", required=True, help="an encoder-decoder translation model: a Hub id or a folder")
    flag("--target_language", required=True, help="such as deu or de; the new rows count as this language")
    flag("--output", type=Path, required=True, help=".jsonl or .parquet; a .csv gets an apostrophe before @mentions")
    flag("--prefix", help="put before each text, such as '<2de> '; T5's own is found without this")
    flag("--source_code", help="for NLLB, M2M100 and mBART: the model's name for the source, such as eng_Latn")
    flag("--target_code", help="likewise for the target, such as hau_Latn")
    flag("--max_length", type=argument_type(COUNT), default=256, help="tokens; longer texts are left out, not cut")
    flag("--num_beams", type=argument_type(COUNT), default=1, help="more is slower and a little better")
    flag("--per_device_eval_batch_size", type=argument_type(COUNT), default=32, help="texts a batch")
    add_flags(parser, DataOptions)
    return parser.parse_args(argv)


def load_translator(args: argparse.Namespace) -> tuple[Any, Any]:
    import torch
    from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer

    from polarkit.storage.hub_faults import hub_errors

    with hub_errors(args.model):
        if not AutoConfig.from_pretrained(args.model, trust_remote_code=False).is_encoder_decoder:
            raise UserError(f"{args.model} is not a translation model. Pass an encoder-decoder as --model.")
        tokenizer = AutoTokenizer.from_pretrained(args.model, trust_remote_code=False)
        model = AutoModelForSeq2SeqLM.from_pretrained(args.model, dtype=torch.float32, trust_remote_code=False)
    return tokenizer, model.to("cuda" if torch.cuda.is_available() else "cpu").eval()


def direct(args: argparse.Namespace, tokenizer: Any, model: Any, source: str, target: str) -> str:
    """Tell the model its two languages, in the way of its family, and return the prefix for each text."""
    from polarkit.data.languages import normalise

    if hasattr(tokenizer, "src_lang"):
        # M2M100 writes the code de as the token __de__.
        tokens = getattr(tokenizer, "lang_code_to_token", {})
        ids = [tokenizer.get_vocab().get(tokens.get(code, code)) for code in (args.source_code, args.target_code)]
        if None in ids:
            raise UserError(f"{args.model} needs --source_code and --target_code, from the list in its model card.")
        tokenizer.src_lang, model.generation_config.forced_bos_token_id = args.source_code, ids[1]
    # T5 lists what it can do under names such as translation_en_to_de.
    tasks = getattr(model.config, "task_specific_params", None) or {}
    prefixes = {
        tuple(map(normalise, name.removeprefix("translation_").split("_to_"))): settings["prefix"]
        for name, settings in tasks.items()
        if name.startswith("translation_") and "prefix" in settings
    }
    if args.prefix is not None or not prefixes:
        return args.prefix or ""
    if (source, target) not in prefixes:
        pairs = ", ".join(" to ".join(pair) for pair in prefixes)
        raise UserError(f"{args.model} translates {pairs}, not {source} to {target}. Change --model, or pass --prefix.")
    return prefixes[source, target]


def translate(texts: list[str], tokenizer: Any, model: Any, args: argparse.Namespace) -> list[str]:
    """A translation of each text, or "" where the text or its translation is too long."""
    from tqdm import tqdm

    lengths = [len(ids) for ids in tokenizer(texts, verbose=False)["input_ids"]]
    order = [row for row in np.argsort(lengths, kind="stable") if lengths[row] <= args.max_length]
    translations, size = [""] * len(texts), args.per_device_eval_batch_size
    for start in tqdm(range(0, len(order), size), desc="translating", unit="batch", disable=None):
        rows = order[start : start + size]
        batch = tokenizer([texts[row] for row in rows], padding=True, return_tensors="pt").to(model.device)
        # A model that repeats itself would otherwise hold up its whole batch.
        limit = 3 * lengths[rows[-1]] + 8
        produced = model.generate(**batch, max_length=limit, num_beams=args.num_beams, do_sample=False)
        for row, ids in zip(rows, produced.tolist(), strict=True):
            # Some models begin with this token, and some are forced to end with it at the limit.
            if tokenizer.eos_token_id in ids[1 : limit - 1]:
                translations[row] = tokenizer.decode(ids, skip_special_tokens=True).strip()
    return translations


def label_columns(posts: Posts, task: Task) -> dict[str, Any]:
    """The labels in the form that the task reads them, with votes as their mean."""
    # Under another language's name, a cell that is known to be wrong would pass for a sound one.
    values = task.with_unreliable_parent().mask_unreliable(posts.column("soft"), posts.langs)
    if task.column:
        held = [[task.labels[label] for label in np.flatnonzero(row == 1)] for row in posts.gold]
        return {
            task.column: [
                own[0] if task.label_type == "exclusive" else json.dumps(own, ensure_ascii=False) for own in held
            ]
        }
    return task.rules.label_cells(task, values)


@command
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    import pyarrow as pa

    from polarkit.data.corpus import load_corpus
    from polarkit.data.languages import normalise
    from polarkit.data.writer import table_writer

    corpus, target = load_corpus(config_from(args, DataOptions)), normalise(args.target_language)
    source, *others = sorted(set(corpus.train.langs))
    if others:
        raise UserError(f"The rows are in {1 + len(others)} languages. Choose one, as in --languages {source}.")
    with table_writer(args.output, filter(None, [args.data])) as write:
        tokenizer, model = load_translator(args)
        prefix = direct(args, tokenizer, model, source, target)
        texts = np.array(translate([prefix + text for text in corpus.train.texts], tokenizer, model, args), object)
        kept = (texts != "") & (texts != corpus.train.texts)
        if not kept.any():
            raise UserError(f"{args.model} translated none of the rows. Check --prefix and --max_length.")
        posts = corpus.train.take(kept)
        columns = {"id": posts.ids + f"_{target}", "source_id": posts.ids, "lang": [target] * len(posts)}
        columns |= {"text": texts[kept], **label_columns(posts, corpus.task)}
        write(pa.table({name: pa.array(column, from_pandas=True) for name, column in columns.items()}))
    print(f"Wrote {len(posts):,} rows to {args.output}, and left out {(~kept).sum():,} too long, empty or unchanged.")


if __name__ == "__main__":
    main()
