"""The data check that comes before training. It counts, and never prints a text, because logs get shared."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

import numpy as np

from polarkit.data.agreement import krippendorff_alpha
from polarkit.data.corpus import Corpus
from polarkit.data.posts import UNKNOWN_LANGUAGE, Posts, concatenate, language_codes
from polarkit.data.tables import aligned, listing
from polarkit.errors import UserError

MOST_LINES = 30
MOST_COLUMNS = 12


def describe(corpus: Corpus, truncated: Mapping[str, int] | None = None) -> str:
    """Rows, label rates and doubts. `truncated` counts by split. Raises where training could teach nothing."""
    task = corpus.task
    splits = {"train": corpus.train, "validation": corpus.validation, "test": corpus.test}
    splits = {name: posts for name, posts in splits.items() if len(posts)}
    positives = (corpus.train.gold == 1).sum(axis=0)
    _refuse_pointless(corpus, positives)

    findings = [*corpus.notes, *_repeats(splits)]
    # A label that never wins a vote is still learnt from the votes that it gets.
    targets = corpus.train.column("soft")
    for counts, kind in (((targets > 0).sum(axis=0), "positives"), ((targets < 1).sum(axis=0), "negatives")):
        if lacking := [label for label, count in zip(task.labels, counts, strict=True) if not count]:
            findings.append(f"No {kind} in train, so nothing can be learnt for: {listing(lacking)}.")
    langs, codes = language_codes(corpus.train.langs)
    ones, known = _counts(corpus.train, codes, len(langs))
    if len(langs) > 1 and (cells := np.argwhere((ones == 0) & (known > 0) & (positives > 0)).tolist()):
        findings.append(f"No positives in train for: {listing(f'{langs[i]} {task.labels[j]}' for i, j in cells)}.")
    unscored = (corpus.validation.gold == 1).sum(axis=0) == 0
    if lacking := [task.labels[index] for index in np.flatnonzero(unscored & (positives > 0))]:
        findings.append(f"No positives in validation, so the score says little about: {listing(lacking)}.")
    if corpus.train.soft is not None:
        rule = "the class with the most votes" if task.label_type == "exclusive" else "a share from 0.5 up as positive"
        findings.append(f"Train has soft labels or votes. Rates and scores count {rule}.")
    findings += _votes(corpus, splits)
    if corpus.extra is not None:
        used = len(corpus.training_rows(corpus.train, corpus.validation)) - len(corpus.train)
        findings.append(f"Extra rows: {used:,} used, {len(corpus.extra) - used:,} left out as tied to held-out rows.")
    findings += _unseen_languages(splits, langs)
    if truncated is not None:
        counts = (f"{count:,} {name} ({count / len(splits[name]):.1%})" for name, count in truncated.items() if count)
        findings.append(f"Truncated, as longer than --max_length: {', '.join(counts) or 'none'}.")

    sizes = ", ".join(f"{len(posts):,} {name}" for name, posts in splits.items())
    kinds = {"binary": "one binary label", "exclusive": f"{len(task.labels)} exclusive classes"}
    title = f"Data check: {sizes} rows; {kinds.get(task.label_type, f'{len(task.labels)} independent labels')}"
    tables = [*_label_table(corpus), "", *_language_table(corpus, splits)]
    return "\n".join([title, "", *tables, "", *(f"- {finding}" for finding in findings)])


def _refuse_pointless(corpus: Corpus, positives: np.ndarray) -> None:
    targets, task = corpus.train.column("soft"), corpus.task
    if not len(targets) or not (np.fmax.reduce(targets) > np.fmin.reduce(targets)).any():
        raise UserError(
            f"All {len(targets):,} training rows have the same {listing(task.labels)}, so there is nothing to learn. "
            "Training needs positives and negatives, and a blank cell is unknown unless you pass --blank_is_zero. "
            "Check the labels, or raise --max_train_samples."
        )
    if task.column and len(task.labels) > 10 and positives.max() <= 1:
        raise UserError(f"No two training rows share a value in the column {task.column!r}. Check --labels.")
    if np.isnan(corpus.validation.gold).all():
        raise UserError("No validation row has a label for this task. Add some, or raise --max_eval_samples.")


def _votes(corpus: Corpus, splits: dict[str, Posts]) -> Iterator[str]:
    if all(posts.soft is None for posts in splits.values()):
        return
    task, posts = corpus.task, concatenate(list(splits.values()))
    shares, voters = posts.column("soft"), posts.column("voters")
    ties = int((np.isnan(posts.gold) & ~np.isnan(shares)).any(axis=1).sum())
    if ties:
        yield f"In {ties:,} rows the votes are tied. They are trained on, but have no gold class and are not scored."
    if not (voters > 1).any():
        return
    if task.label_type != "exclusive" and (halves := int(((shares == 0.5) & (voters > 1)).any(axis=1).sum())):
        yield f"In {halves:,} rows a label has exactly half of the votes."
    ayes = np.nan_to_num(shares * voters)
    if task.label_type == "exclusive":
        alphas = {"": krippendorff_alpha(ayes)}
    else:
        noes = np.nan_to_num((1 - shares) * voters)
        alphas = {name: krippendorff_alpha(np.c_[ayes[:, n], noes[:, n]]) for n, name in enumerate(task.labels)}
    shown = listing(f"{alpha:.3f} {name}".strip() for name, alpha in alphas.items() if not np.isnan(alpha))
    most = voters.max(axis=1)
    yield (
        f"Annotators' agreement (Krippendorff's alpha; 1 is perfect, 0 is chance): {shown or 'undefined'}, "
        f"from {(most > 1).sum():,} rows with {most[most > 1].mean():.1f} votes on average."
    )


def _counts(posts: Posts, codes: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Positive and known cells, as (languages, labels)."""
    ones, known = (
        np.stack([np.bincount(codes[column], minlength=size) for column in cells.T], axis=1)
        for cells in (posts.gold == 1, ~np.isnan(posts.gold))
    )
    return ones, known


def _repeats(splits: dict[str, Posts]) -> Iterator[str]:
    copies = {name: posts.column("copies") for name, posts in splits.items()}
    duplicates = []
    for name, posts in splits.items():
        order = np.argsort(copies[name])
        _, starts, sizes = np.unique(copies[name][order], return_index=True, return_counts=True)
        if len(starts) < len(order):
            gold = posts.gold[order]
            torn = (np.fmax.reduceat(gold, starts) > np.fmin.reduceat(gold, starts)).any(axis=1)
            ids = f" (such as id {min(posts.ids[order[np.repeat(torn, sizes)]])})" if torn.any() else ""
            duplicates.append(f"{name} {len(order) - len(starts):,}, with {torn.sum():,} contradictory texts{ids}")
        if empty := sum(not text.strip() for text in posts.texts):
            yield f"Empty texts in {name}: {empty:,}. They are scored like any other."
    yield f"Duplicate rows: {'; '.join(duplicates) or 'none'}."

    overlaps = []
    for first, second in combinations(splits, 2):
        if texts := np.isin(copies[second], copies[first], kind="table").sum():
            overlaps.append(f"{texts:,} {second} texts are also in {first}, as they are or as retweets and the like")
        ours, theirs = splits[first].groups, splits[second].groups
        if ours is not None and theirs is not None and (groups := set(ours).intersection(theirs) - {""}):
            overlaps.append(f"{len(groups):,} {second} groups are also in {first}")
    yield f"Overlap between splits: {'; '.join(overlaps) + '. That can flatter the scores' if overlaps else 'none'}."


def _unseen_languages(splits: dict[str, Posts], trained: Sequence[str]) -> Iterator[str]:
    # Training rows that name no language could be in any.
    if UNKNOWN_LANGUAGE in trained:
        return
    for name, posts in splits.items():
        rows = Counter(posts.langs)
        if unseen := [lang for lang in rows if lang not in (*trained, UNKNOWN_LANGUAGE)]:
            count = sum(rows[lang] for lang in unseen)
            yield f"{count:,} {name} rows are in a language that train lacks: {listing(unseen)}."


def _rate(ones: int, known: int) -> str:
    return f"{ones / known:.1%}" if known else "-"


def _label_table(corpus: Corpus) -> list[str]:
    ones, known = (corpus.train.gold == 1).sum(axis=0), (~np.isnan(corpus.train.gold)).sum(axis=0)
    rows = [
        [f"{index + 1} {label}", f"{ones[index]:,}", _rate(ones[index], known[index]), f"{len(corpus.train) - n:,}"]
        for index, (label, n) in enumerate(zip(corpus.task.labels, known, strict=True))
    ]
    return _shortened(["label, in train", "positives", "rate", "unknown"], rows)


def _language_table(corpus: Corpus, splits: dict[str, Posts]) -> list[str]:
    langs, codes = language_codes(np.concatenate([posts.langs for posts in splits.values()]))
    by_split = np.split(codes, np.cumsum([len(posts) for posts in splits.values()])[:-1])
    sizes = np.stack([np.bincount(part, minlength=len(langs)) for part in by_split], axis=1)
    ones, known = (counts[:, :MOST_COLUMNS] for counts in _counts(corpus.train, by_split[0], len(langs)))
    rows = [
        [langs[index], *(f"{size:,}" for size in sizes[index]), *map(_rate, ones[index], known[index])]
        for index in sorted(range(len(langs)), key=lambda index: -sizes[index, 0] if len(langs) > MOST_LINES else 0)
    ]
    return _shortened(["language", *splits, "rate of 1", *map(str, range(2, ones.shape[1] + 1))], rows)


def _shortened(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    more = [f"and {len(rows) - MOST_LINES:,} more"] if len(rows) > MOST_LINES else []
    return [aligned([header, *rows[:MOST_LINES]]), *more]
