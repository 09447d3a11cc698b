"""Posts to score, from what a Python program holds: strings, or a table."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from polarkit.data.frames import missing_in_pandas, strings
from polarkit.data.headers import TEXT_NAMES
from polarkit.data.ids import Occurrences, hash_ids
from polarkit.data.languages import normalise, refuse_slip
from polarkit.data.posts import UNKNOWN_LANGUAGE, Posts
from polarkit.data.sources import Reader, checked_texts
from polarkit.data.tables import Table
from polarkit.errors import UserError
from polarkit.settings.config import ReadOptions


def posts_from_table(table: Table, options: ReadOptions, context: bool) -> Posts:
    if not (options.text_column or any(map(table.find, TEXT_NAMES))):
        table.require("text", "Rename the column of texts, or pass that column itself.")
    # Only references to context need the ids.
    reader = Reader(None, options if context else replace(options, id_column="none"), unique_ids=False)
    return reader.whole([table])[0] if context else reader.convert(table)


def posts_from_texts(texts: Any) -> Posts:
    listed = checked_texts(strings([texts] if _is_one(texts) else texts, "texts"), lambda row: f"Text {row + 1}")
    ids, langs = hash_ids(listed, Occurrences()), np.full(len(listed), UNKNOWN_LANGUAGE, object)
    return Posts(np.array(ids, object), langs, np.array(listed, object), np.empty((len(listed), 0), np.float32))


def with_languages(posts: Posts, languages: Any, place: str) -> Posts:
    """`languages` is one for all the posts, or one for each. Where it names none, a post keeps its own."""
    if languages is None:
        return posts
    names = strings([languages] * len(posts) if _is_one(languages) else languages, place)
    if len(names) != len(posts):
        raise UserError(f"There are {len(posts)} texts but {len(names)} languages. Give one, or one for each text.")
    for name in dict.fromkeys(names):
        refuse_slip(name, place)
    langs = np.array([normalise(name) for name in names], object)
    return replace(posts, langs=np.where(langs == UNKNOWN_LANGUAGE, posts.langs, langs))


def _is_one(value: Any) -> bool:
    """A string, or what a DataFrame's cell holds in the place of one."""
    return isinstance(value, (str, *missing_in_pandas())) or (isinstance(value, float) and math.isnan(value))
