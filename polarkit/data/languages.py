"""One code for each language, however it was written: ISO 639-3, in POLAR's spelling where that differs."""

import functools
import re
import unicodedata
from pathlib import Path

from polarkit.data.posts import UNKNOWN_LANGUAGE

POLAR_LANGUAGES = {
    "amh": "amharic",
    "arb": "arabic",
    "ben": "bengali",
    "deu": "german",
    "eng": "english",
    "fas": "persian",
    "hau": "hausa",
    "hin": "hindi",
    "ita": "italian",
    "khm": "khmer",
    "mya": "burmese",
    "nep": "nepali",
    "ori": "odia",
    "pan": "punjabi",
    "pol": "polish",
    "rus": "russian",
    "spa": "spanish",
    "swa": "swahili",
    "tel": "telugu",
    "tur": "turkish",
    "urd": "urdu",
    "zho": "chinese",
}
WITHOUT_MANIFESTATIONS = ("ita", "mya", "pol", "rus")
_SPELLINGS = {
    **{code: code for code in POLAR_LANGUAGES},
    **{name: code for code, name in POLAR_LANGUAGES.items()},
    # ISO has a code for the macrolanguage and another for its standard form. POLAR uses one of each pair.
    **{"ara": "arb", "cmn": "zho", "pes": "fas", "swh": "swa", "ory": "ori", "npi": "nep"},
    **dict.fromkeys(("", "und", "unknown", "none", "null", "nan", "na", "n/a", "-", "?"), UNKNOWN_LANGUAGE),
}


@functools.lru_cache(maxsize=4096)
def normalise(code: str) -> str:
    """What is not a language code is kept in lower case, so that its rows still get a score of their own."""
    code = unicodedata.normalize("NFKC", code).strip().rstrip(".").casefold()
    if code not in _SPELLINGS and (tag := re.fullmatch(r"([a-z]{2,3})([-_][a-z0-9]{2,8})*", code)):
        import langcodes

        try:
            code = langcodes.Language.get(tag[1]).to_alpha3()
        except LookupError:
            return code
    return _SPELLINGS.get(code, code)


def language_of(file: Path, in_folder: bool) -> str:
    """The language that a name such as eng.csv or pred_eng.csv states.

    Most short words are some language's code (all, new, my, it), so a file on its own must use one of POLAR's, and a
    file in a split's folder must name a language that has a two-letter code.
    """
    stem = file.name.split(".")[0].casefold().removeprefix("pred_")
    if stem in POLAR_LANGUAGES:
        return stem
    if in_folder and re.fullmatch("[a-z]{2,3}", stem):
        import langcodes

        if langcodes.tag_is_valid(stem) and len(langcodes.standardize_tag(stem)) == 2:
            return normalise(stem)
    return UNKNOWN_LANGUAGE
