"""The probe's head: logistic regression on states and n-grams for all languages, then on states for each.

With many rows, its logits are averaged with those of a network with a hidden layer, which errs on other texts.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import expit, log_expit, logit

from polarkit.data.copies import copy_groups
from polarkit.data.languages import respelled
from polarkit.data.posts import UNKNOWN_LANGUAGE, Posts, language_rows
from polarkit.evaluation.thresholds import THRESHOLD_RANGE, best_expected_threshold, has_few_examples
from polarkit.models.classic.hidden_layer import USUAL_SHARE, HiddenLayer, is_harmed
from polarkit.models.classic.logistic import SideBySide, fit_logistic, label_probabilities
from polarkit.models.classic.ngrams import Weighting
from polarkit.models.classic.penalty import MOST_ROWS, fit_variance
from polarkit.models.kind import Examples
from polarkit.storage.arrays import Arrays, load_arrays, save_arrays
from polarkit.tasks import Task

WEIGHTS, NGRAM_WEIGHTS, HIDDEN_WEIGHTS = "probe.safetensors", "ngrams.safetensors", "hidden.safetensors"
# A text's states are scaled to a length of about 1, and its TF-IDF to this.
NGRAM_LENGTH = 0.85
# The spread of the texts along the direction of a label's name, on that scale.
NAME_LENGTH = 0.3
# The solver holds about ten arrays of (n-grams, labels), so with many labels the rarest n-grams are left out.
MAX_NGRAM_WEIGHTS = 1 << 22
# The prior variance of a language's changes to the shared weights.
LANGUAGE_VARIANCE = 3.0
# A language with fewer rows than this keeps the shared weights.
MIN_ROWS = 30
# With half this many rows a hidden layer gains nothing yet.
# Its training computes the labels of every language, which limits their number.
ROWS_FOR_HIDDEN_LAYER, MOST_HIDDEN_OUTPUTS = 20_000, 4096
# A trial on this many rows, of which every fourth is held out, finds the labels that the hidden layer harms.
TRIAL_ROWS = 20_000


class ProbeInputs(NamedTuple):
    """What a head reads of some texts."""

    # Of all the backbones, side by side.
    states: np.ndarray
    ngram_counts: sparse.csr_array
    # In training: the states of the labels' own names.
    name_states: np.ndarray | None = None
    # In prediction: how many rows of `states` each text has. The probabilities then have those rows too.
    windows: np.ndarray | int = 1


class HeadChoices(NamedTuple):
    """What a head settles from its rows. The heads that score those rows for it must settle the same."""

    # Of the shared weights' prior.
    variance: float
    # For each label, whether it has few examples.
    few: np.ndarray
    # For each label, the hidden layer's share of its logit.
    hidden_share: np.ndarray


@dataclass(frozen=True)
class ProbeHead:
    """The weights that turn states and n-grams into probabilities."""

    task: Task
    # The states' "weights", "intercept" and "shift" for each. The shared ones stand under UNKNOWN_LANGUAGE.
    by_language: dict[str, Arrays]
    # A `Weighting`'s arrays, and "weights". Heads of formats 2 and 3 have none.
    ngrams: Arrays | None
    hidden: HiddenLayer | None
    # They are not stored.
    choices: HeadChoices | None = None

    def predict_proba(self, inputs: ProbeInputs, langs: np.ndarray) -> np.ndarray:
        states, logits = inputs.states, np.zeros((len(langs), len(self.task.labels)))
        if self.ngrams:
            tfidf = Weighting(self.ngrams["buckets"], self.ngrams["idf"]).apply(inputs.ngram_counts)
            logits += tfidf @ self.ngrams["weights"]
        else:
            # Those formats also read only two of the three layers.
            states = states[:, : states.shape[1] // 3 * 2]
        logits, langs = np.repeat(logits, inputs.windows, axis=0), np.repeat(langs, inputs.windows)
        shift = np.empty_like(logits)
        for lang, rows in language_rows(langs).items():
            own = self.of_language(lang)
            logits[rows] += states[rows] @ own["weights"] + own["intercept"]
            shift[rows] = own["shift"]
        if self.hidden:
            logits = self.hidden.averaged_with(logits, states, langs)
        return label_probabilities(_joint(self.task, logits) + shift, self.task)

    def of_language(self, lang: str) -> Arrays:
        return self.by_language.get(lang, self.by_language[UNKNOWN_LANGUAGE])

    def shifted(self, shift: np.ndarray) -> "ProbeHead":
        moved = {lang: {**own, "shift": own["shift"] + shift} for lang, own in self.by_language.items()}
        return replace(self, by_language=moved)

    def save(self, folder: Path) -> None:
        save_arrays(folder / WEIGHTS, self.by_language)
        if self.ngrams:
            save_arrays(folder / NGRAM_WEIGHTS, {UNKNOWN_LANGUAGE: self.ngrams})
        if self.hidden:
            self.hidden.save(folder / HIDDEN_WEIGHTS)

    @classmethod
    def load(cls, folder: Path, task: Task) -> "ProbeHead":
        ngrams = load_arrays(folder / NGRAM_WEIGHTS)[UNKNOWN_LANGUAGE] if (folder / NGRAM_WEIGHTS).exists() else None
        hidden = HiddenLayer.load(folder / HIDDEN_WEIGHTS) if (folder / HIDDEN_WEIGHTS).exists() else None
        return cls(task, respelled(load_arrays(folder / WEIGHTS)), ngrams, hidden)


def fit_head(examples: Examples, choices: HeadChoices | None = None) -> ProbeHead:
    task, langs, (states, counts, names, _) = examples.task, examples.posts.langs, examples.inputs
    centre = states.mean(axis=0, dtype=np.float64).astype(np.float32)
    states = states - centre
    spread = np.sqrt(np.einsum("ij,ij->j", states, states) / len(states))
    # A feature that hardly varies must not have its rounding noise blown up.
    scale = 1 / ((spread + 0.01 * spread.mean() + 1e-6) * np.float32(np.sqrt(len(spread))))
    states *= scale
    weighting = Weighting.fit(counts, MAX_NGRAM_WEIGHTS // len(task.labels))
    tfidf = weighting.apply(counts) * np.float32(NGRAM_LENGTH)
    choices = choices or _choose(examples, states, tfidf)

    positive, negative = sides = _sides(task, examples.targets)
    rows_by_language, hidden = _own_languages(langs), None
    if choices.hidden_share.any():
        from polarkit.models.neural.hidden_layer_fit import fit_hidden_layer

        hidden = fit_hidden_layer(
            states, sides, rows_by_language, choices.hidden_share, examples.seed, examples.precision
        )
    directions = _name_directions(states, None if names is None else (names - centre) * scale, choices.few)
    features = SideBySide(states, sparse.hstack([tfidf, sparse.csr_array(states @ directions)], format="csr"))
    # A label has a weight for its own name's direction alone.
    variance = np.full((features.shape[1], len(task.labels)), choices.variance, np.float32)
    variance[-len(task.labels) :] *= np.eye(len(task.labels), dtype=np.float32)
    all_weights, intercept = fit_logistic(features, positive, negative, variance)
    weights, ngram_weights, name_weights = np.split(all_weights, [states.shape[1], -len(task.labels)])
    weights = weights + directions @ name_weights
    logits = features @ all_weights + intercept
    rates = expit(_joint(task, logits)).mean(axis=0)

    def shift_for(lang: str, own_states: np.ndarray, own_logits: np.ndarray) -> np.ndarray:
        if not examples.tune_for_threshold:
            return np.zeros(len(task.labels))
        if hidden:
            own_logits = hidden.averaged_with(own_logits, own_states, np.full(len(own_states), lang))
        return _shift(task, expit(_joint(task, own_logits)), rates, choices.few)

    def for_raw_states(own_weights: np.ndarray, own_intercept: np.ndarray, shift: np.ndarray) -> Arrays:
        scaled = own_weights * scale[:, None]
        return {"weights": scaled, "intercept": own_intercept - centre @ scaled, "shift": shift}

    by_language = {UNKNOWN_LANGUAGE: for_raw_states(weights, intercept, shift_for(UNKNOWN_LANGUAGE, states, logits))}
    for lang, rows in rows_by_language.items():
        own, start = states[rows], logits[rows]
        change, rise = fit_logistic(own, positive[rows], negative[rows], LANGUAGE_VARIANCE, start=start)
        shift = shift_for(lang, own, start + own @ change + rise)
        by_language[lang] = for_raw_states(weights + change, intercept + rise, shift)
    ngrams = {**vars(weighting), "weights": ngram_weights * NGRAM_LENGTH}
    return ProbeHead(task, by_language, ngrams, hidden and hidden.for_raw_states(centre, scale), choices)


def _choose(examples: Examples, states: np.ndarray, tfidf: sparse.csr_array) -> HeadChoices:
    task, posts, targets = examples.task, examples.posts, examples.targets
    rows = _distinct_rows(posts, MOST_ROWS)
    kernel = states[rows] @ states[rows].T + (tfidf[rows] @ tfidf[rows].T).toarray()
    variance, few = fit_variance(kernel, targets[rows]), has_few_examples(task, targets)
    outputs = len(task.labels) * (1 + len(_own_languages(posts.langs)))
    if examples.run_texts < ROWS_FOR_HIDDEN_LAYER or outputs > MOST_HIDDEN_OUTPUTS:
        return HeadChoices(variance, few, np.zeros(len(few), np.float32))
    usual = HeadChoices(variance, few, np.full(len(few), USUAL_SHARE, np.float32))
    return usual._replace(hidden_share=usual.hidden_share * ~_harmed_labels(examples, usual))


def _harmed_labels(examples: Examples, choices: HeadChoices) -> np.ndarray:
    """The hidden layer reads no n-grams, so it only dilutes a label that hangs on spelling, such as a keyword's."""

    def part(rows: np.ndarray) -> Examples:
        whole = examples.inputs
        inputs = whole._replace(states=whole.states[rows], ngram_counts=whole.ngram_counts[rows])
        posts, targets = examples.posts.take(rows), examples.targets[rows]
        return replace(examples, posts=posts, inputs=inputs, targets=targets, tune_for_threshold=False)

    rows = _distinct_rows(examples.posts, TRIAL_ROWS)
    is_held = np.arange(len(rows)) % 4 == 3
    trial, held = fit_head(part(rows[~is_held]), choices), part(rows[is_held])
    alone = replace(trial, hidden=None).predict_proba(held.inputs, held.posts.langs)
    return is_harmed(alone, trial.predict_proba(held.inputs, held.posts.langs), held.targets)


def _own_languages(langs: np.ndarray) -> dict[str, np.ndarray]:
    """The rows of each language that gets weights of its own."""
    named = ((lang, rows) for lang, rows in language_rows(langs).items() if lang != UNKNOWN_LANGUAGE)
    return {lang: rows for lang, rows in named if MIN_ROWS <= len(rows) < len(langs)}


def _name_directions(states: np.ndarray, names: np.ndarray | None, few: np.ndarray) -> np.ndarray:
    """For each label with few examples, where its name lies from the others', shaped (states, labels).

    A text about fear lies towards "fear", which a dozen examples are too few to find. The head may follow that
    direction more freely than any other, but need not, so a name that means nothing does little harm.
    """
    if names is None or len(names) < 2:
        return np.zeros((states.shape[1], len(few)), np.float32)
    names = names / (np.linalg.norm(names, axis=1, keepdims=True) + 1e-9)
    directions = (names - names.mean(axis=0)).T
    spread = (states @ directions).std(axis=0)
    return (directions * few * NAME_LENGTH / np.where(spread > 1e-6, spread, np.inf)).astype(np.float32)


def _distinct_rows(posts: Posts, most: int) -> np.ndarray:
    """Rows to leave out in a trial. One whose copy stayed in would favour whatever learns by heart."""
    rows = np.linspace(0, len(posts) - 1, min(len(posts), most)).astype(int)
    return rows[np.unique(copy_groups([posts.take(rows)])[0], return_index=True)[1]]


def _sides(task: Task, targets: np.ndarray) -> np.ndarray:
    """How much each row counts for and against each label. A label with a parent is learnt where the parent holds."""
    whole = np.ones_like(targets)
    if task.parent:
        parent = task.labels.index(task.parent)
        # Where the parent is unknown or contradicted, any other label shows that it holds.
        whole *= np.nan_to_num(targets).max(axis=1, keepdims=True)
        whole[:, parent] = 1
    return np.nan_to_num(np.stack([targets, whole - targets])).astype(np.float32)


def _shift(task: Task, prob: np.ndarray, rates: np.ndarray, few: np.ndarray) -> np.ndarray:
    """What moves each label's best threshold to 0.5. Exclusive classes go half of the way to being equally common.

    `prob` is for the training rows of one language, and `rates` are the labels' in all languages.
    """
    if task.label_type == "exclusive":
        return -np.log(prob.mean(axis=0).clip(*THRESHOLD_RANGE)) / 2
    # A head knows a few examples by heart, so its own rows can't place their threshold. Held-out rows do that later,
    # and starting from the label's rate lets them be compared across folds.
    cutoffs = rates.clip(1e-4, 1 - 1e-4)
    for subtask in task.subtasks:
        for column in task.columns(subtask.labels):
            if not few[column]:
                best = best_expected_threshold(subtask, prob[:, column], prob[:, column], on_gold=True)
                cutoffs[column] = np.clip(best, *THRESHOLD_RANGE)
    return -logit(cutoffs)


def _joint(task: Task, logits: np.ndarray) -> np.ndarray:
    """From the logits of labels given their parent, to those of the labels outright."""
    if not task.parent:
        return logits
    parent = task.labels.index(task.parent)
    own, above = logits.astype(np.float64), logits[:, parent, None].astype(np.float64)
    joint = log_expit(own) + log_expit(above) - np.logaddexp(log_expit(-above), log_expit(above) + log_expit(-own))
    joint[:, parent] = logits[:, parent]
    return joint
