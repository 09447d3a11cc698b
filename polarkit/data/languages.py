"""One code for each language, however it was written: ISO 639-3, in POLAR's spelling where that differs."""

import difflib
import functools
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from polarkit.data.posts import UNKNOWN_LANGUAGE
from polarkit.errors import UserError
from polarkit.tasks import organisers_languages

LANGUAGE_TAG = re.compile(r"([a-z]{2,3})([-_][a-z0-9]{2,8})*")
_SPELLINGS = {
    # ISO has a code for the macrolanguage and another for its standard form. POLAR uses one of each pair.
    **{"ara": "arb", "cmn": "zho", "pes": "fas", "swh": "swa", "ory": "ori", "npi": "nep"},
    **dict.fromkeys(("", "und", "unknown", "none", "null", "nan", "na", "n/a", "-", "?"), UNKNOWN_LANGUAGE),
}
# How alike a word and a language's name must be for the word to be a slip.
SLIP_LIKENESS = 0.82


def normalise(name: str) -> str:
    """What is no language's code or name, such as "Roman Urdu", is kept in lower case as a language of its own."""
    return code_of(name) or _folded(name)


@functools.lru_cache(maxsize=4096)
def code_of(name: str) -> str | None:
    """From a code, a tag such as en-GB, or a name in any language."""
    name = _folded(name)
    if name in _SPELLINGS:
        return _SPELLINGS[name]
    if name in organisers_languages():
        return name
    import langcodes

    tag = LANGUAGE_TAG.fullmatch(name)
    if tag and langcodes.tag_is_valid(tag[1]):
        language = langcodes.Language.get(tag[1])
    else:
        from language_data.names import normalize_name

        # langcodes.find would also match a name's beginning, and so take "Roman Urdu" for Romany.
        codes = _names("und").get(normalize_name(name))
        language = langcodes.Language.get(codes[0].decode() if codes else "und")
        # Whoever writes "Hinglish" means something other than Hindi.
        if not codes or language.script == "Latn":
            return None
    try:
        code = language.to_alpha3()
    except LookupError:
        return None
    return _SPELLINGS.get(code, code)


def refuse_slip(name: str, place: str) -> None:
    """A misspelt name would become a language of its own, with a model, a threshold and a share of the score."""
    word = _folded(name)
    # Hinglish, Singlish and Denglish are meant.
    if code_of(name) is None and not re.fullmatch(".{3,}glish", word):
        common = [known for known in _common_names() if abs(len(known) - len(word)) <= 1]
        if meant := difflib.get_close_matches(word, common, 1, SLIP_LIKENESS):
            raise UserError(
                f"{place}: {name[:40]!r} is no language. If it means {meant[0].title()}, correct it. "
                "Otherwise give it a name that is less like that."
            )


def respelled[Value](by_language: Mapping[str, Value]) -> dict[str, Value]:
    """Stored values under today's codes: what was saved for "french" serves "fra", unless that has its own."""
    return {normalise(name): by_language.get(normalise(name), value) for name, value in by_language.items()}


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().rstrip(".").casefold()


@functools.cache
def _common_names() -> list[str]:
    """The English names of the languages that have a two-letter code."""
    return [name for name, code in _names("en").items() if len(code) == 2]


@functools.cache
def _names(written_in: str) -> Any:
    from language_data.names import load_trie
    from language_data.util import data_filename

    return load_trie(data_filename(f"trie/{written_in}/name_to_language.marisa"))
