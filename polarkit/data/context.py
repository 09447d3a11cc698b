"""The conversation around each post, and its thread, from columns that refer to other rows, as in DETESTS-Dis."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from polarkit.data.copies import linked
from polarkit.data.posts import Posts
from polarkit.data.tables import Table

# A row's own comment, the sentence before it, the comment before it, and the thread's first comment.
REFERENCES = ("comment_id", "level1", "level2", "level3")


def has_references(table: Table) -> bool:
    return all(table.find(name) for name in REFERENCES)


def with_context(posts: Posts, tables: Sequence[Table]) -> Posts:
    """Resolve references among one file's rows, so that training and prediction see the same context."""

    def references(name: str) -> list[str]:
        cells = (cell.strip() for table in tables for cell in table.cells(table.require(name, "Add it.")))
        return ["" if cell in ("0", "0.0") else cell for cell in cells]

    comment, sentence_before, comment_before, first_comment = map(references, REFERENCES)
    sentences = dict(zip(posts.ids, posts.texts, strict=True))
    pieces = defaultdict(list)
    for name, text in zip(comment, posts.texts, strict=True):
        pieces[name].append(text)
    comments = {name: " ".join(texts) for name, texts in pieces.items() if name}
    before = [
        " ".join(filter(None, (sentences.get(sentence), comments.get(name))))
        for sentence, name in zip(sentence_before, comment_before, strict=True)
    ]
    after = [comments.get(name, "") for name in first_comment]
    # A reference that leads nowhere gives no text, but still shows that two rows share a thread.
    threads = linked([comment, comment_before, first_comment], [posts.ids, sentence_before])
    return replace(
        posts,
        before=np.array(before, object),
        after=np.array(after, object),
        groups=posts.ids[threads] if posts.groups is None else posts.groups,
    )
