"""The forms of a post that a model can be given. A run saves its choice, and prediction applies it again."""

import re
import sys

import regex

from polarkit.data.posts import Posts

# Links, pictographs, flags, skin tones and keycaps. A joiner goes only where it follows one of them, because
# Persian and Indic scripts spell with it.
LINK = r"(?i:https?://|www\.)\S+"
_PICTURE = r"[\p{Extended_Pictographic}\p{Regional_Indicator}\p{Emoji_Modifier}\uFE0F\u20E3\U000E0020-\U000E007F]"
NOISE = rf"{LINK}|(?:{_PICTURE}\u200D?)+"
_NOISE = regex.compile(NOISE)
# Wide ranges that hold every character which NOISE can start an emoji with.
_SYMBOL = re.compile("[\xa9\xae\u203c-\u2bff\u3030\u303d\u3297\u3299\ufe0f\U0001f000-\U0001ffff\U000e0020-\U000e007f]")


def noise_for_re() -> str:
    """NOISE for Python's own `re`, which knows no Unicode properties."""
    spans = (match.span() for match in regex.finditer(f"{_PICTURE}+", "".join(map(chr, range(sys.maxunicode + 1)))))
    return NOISE.replace(_PICTURE, "[" + "".join(rf"\U{start:08X}-\U{end - 1:08X}" for start, end in spans) + "]")


def without_noise(text: str) -> str:
    # Most texts have none, and these looks spare them the slower search.
    suspect = "://" in text or "w." in text or "W." in text or (not text.isascii() and _SYMBOL.search(text))
    return _NOISE.sub(" ", text) if suspect else text


def clean(text: str) -> str:
    return " ".join(without_noise(text).split())


def prepare(posts: Posts, preparation: str) -> list[str]:
    if preparation == "clean":
        return [clean(text) for text in posts.texts]
    if preparation == "context":
        pieces = zip(posts.column("before"), posts.texts, posts.column("after"), strict=True)
        return [" ".join(filter(None, row)) for row in pieces]
    return posts.texts.tolist()
