"""Which posts are copies of each other. A model that has trained on one would be flattered by a score on another."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from polarkit.data.ids import digests
from polarkit.data.posts import Posts
from polarkit.data.preparation import LINK, clean, prepare, without_noise

# What a platform puts round a post that is passed on or answered, in folded text. Published corpora often have
# placeholders for the names and links.
_WRAPPING = re.compile(
    r"^[rm]t\b:?"
    # In a script without spaces, only a space or a colon shows where a name ends.
    r"|(?<![a-z0-9_])(?:(?:rt|mt|via) ?)?@(?:\w{1,30}(?=[ :：])|[^\W\u0e00-\uffff]+(?:[.@-][a-z0-9]+)*):?"
    r"|(?:rt )?[\[<](?:user|url|link)[\]>]:?"
    r"|(?<!\S)(?:[\w.-]{1,60}\.[a-z]{2,6}/\S+|(?:https?|httpurl|url)(?!\S))"
)
# What is left at a post's ends once that is gone, as of `.@ann, "..." (via @bo)`.
_LEFTOVERS = " .,:;-–—|/()[]\"'“”‘’«»：，"
# Twitter's exports cut a retweet off at 140 characters. Past the name and any links, this much of it is nearly sure.
CUT_OFF_CHARACTERS = 60
_NO_TEXT = digests([""])[0]


def text_keys(texts: Iterable[str]) -> np.ndarray:
    """Equal for texts that differ only in case, spacing and how accents are stored, and 0 for an empty one."""
    return _keys(map(_folded, texts))


def copy_groups(parts: Sequence[Posts]) -> list[np.ndarray]:
    """For each of the parts, a number from 1 up for each post, which it shares with its copies in all of them.

    Copies are the same but for case, spacing, links, emoji, @names and a retweet's mark. An empty text has none.
    """
    texts = np.concatenate([posts.texts for posts in parts])
    columns = _key_columns(texts)
    if any(posts.before is not None for posts in parts):
        columns.append(text_keys(text for posts in parts for text in prepare(posts, "context")))
    groups = linked(*([column] for column in columns)) + 1
    return np.split(groups, np.cumsum([len(posts) for posts in parts])[:-1])


def differ_as_copies(posts: Posts) -> bool:
    """Whether any of these posts are copies without being the same text."""
    keys = text_keys(posts.texts)
    return len(np.unique(posts.column("copies")[keys != 0])) < len(np.unique(keys[keys != 0]))


def _key_columns(texts: np.ndarray) -> list[np.ndarray]:
    """Hashes that each make copies of the texts that share them."""
    cores, wrapped = np.empty(len(texts), object), np.empty(len(texts), bool)
    for row, text in enumerate(texts):
        cleaned = without_noise(text)
        folded = _folded(cleaned)
        cores[row] = core = _unwrapped(folded)
        wrapped[row] = len(core) < len(folded) or len(cleaned) < len(text)
    # Where links, names and emoji are all there is, they are the post.
    hollow, cleaned_keys, bare_keys = np.flatnonzero(cores == ""), *np.zeros((2, len(texts)), np.uint64)
    cleaned_keys[hollow] = text_keys(map(clean, texts[hollow]))
    bare_keys[hollow] = _keys(_unwrapped(_folded(re.sub(LINK, " ", text))) or _folded(text) for text in texts[hollow])
    cut_off = [core for core in cores[wrapped] if core.endswith(("…", "...")) and len(core) > CUT_OFF_CHARACTERS]
    return [
        _keys(cores),
        cleaned_keys,
        bare_keys,
        _keys_like(cores[wrapped], cores, lambda core: core.strip(_LEFTOVERS)),
        _keys_like(cut_off, cores, lambda core: core[:CUT_OFF_CHARACTERS]),
    ]


def _keys_like(passed_on: Iterable[str], cores: np.ndarray, loosened: Callable[[str], str]) -> np.ndarray:
    """A looser likeness, which counts only with a post that shows signs of having been passed on."""
    keys = np.zeros(len(cores), np.uint64)
    if wanted := set(map(loosened, passed_on)):
        rows = np.flatnonzero([loosened(core) in wanted for core in cores])
        keys[rows] = _keys(map(loosened, cores[rows]))
    return keys


def _unwrapped(text: str) -> str:
    if "@" in text or "/" in text or "[" in text or "<" in text or "http" in text or "url" in text or text[1:2] == "t":
        return " ".join(_WRAPPING.sub(" ", text).split())
    return text


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _keys(strings: Iterable[str]) -> np.ndarray:
    keys = digests(strings)
    return np.where(keys == _NO_TEXT, np.uint64(0), keys)


def linked(*families: Sequence[Any]) -> np.ndarray:
    """For each row, the first row that it is tied to, directly or through others.

    A family is a list of columns whose values name the same things. Sharing a value ties rows, unless it is blank.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = len(families[0][0])
    pairs = []
    for family in families:
        values = np.concatenate([c if isinstance(c, np.ndarray) else np.array(c, object) for c in family])
        filled = np.flatnonzero(values.astype(bool))
        keys = digests(values[filled]) if values.dtype == object else values[filled]
        # Most rows share nothing, and a graph of only the repeats stays small enough for the processor's cache.
        order = np.argsort(keys)
        repeats = np.flatnonzero(np.diff(keys[order]) == 0)
        pairs.append(filled[order[np.stack([repeats, repeats + 1])]] % count)
    tied, edges = np.unique(np.hstack(pairs), return_inverse=True)
    graph = coo_array((np.ones(edges.size // 2, bool), tuple(edges.reshape(2, -1))), shape=(len(tied), len(tied)))
    components = connected_components(graph, directed=False)[1]
    leaders = np.arange(count)
    leaders[tied] = tied[np.unique(components, return_index=True)[1][components]]
    return leaders
