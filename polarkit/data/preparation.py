"""The forms of a post that a model can be given. A run saves its choice, and prediction applies it again."""

import regex

from polarkit.data.posts import Posts

PREPARATIONS = ("raw", "clean", "context")
# Links, pictographs, flags, skin tones and keycaps. A joiner goes only where it follows one of them, because
# Persian and Indic scripts spell with it.
NOISE = (
    r"(?i:https?://|www\.)\S+"
    r"|(?:[\p{Extended_Pictographic}\p{Regional_Indicator}\p{Emoji_Modifier}\uFE0F\u20E3\U000E0020-\U000E007F]\u200D?)+"
)


def clean(text: str) -> str:
    return " ".join(regex.sub(NOISE, " ", text).split())


def prepare(posts: Posts, preparation: str) -> list[str]:
    if preparation == "clean":
        return [clean(text) for text in posts.texts]
    if preparation == "context":
        pieces = zip(posts.column("before"), posts.texts, posts.column("after"), strict=True)
        return [" ".join(filter(None, row)) for row in pieces]
    return posts.texts.tolist()
