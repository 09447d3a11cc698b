from collections import Counter

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.linear_model import LogisticRegression

from polarkit.data.posts import Posts
from polarkit.errors import UserError
from polarkit.models.classic import grid_search, ngrams
from polarkit.models.classic.logistic import balance, fit_logistic
from polarkit.models.kind import Examples
from polarkit.models.kinds import forest, svm, tfidf
from polarkit.registry import MODEL_KINDS
from polarkit.tasks import TASKS, custom_task

TASK = custom_task(("fruit", "metal"))
CUES = ("banana", "copper", "violin")
FILLER = ("the", "one", "quiet", "river", "walks", "under", "seven", "clouds", "today", "again", "north", "paper")
KINDS = pytest.mark.parametrize("kind", ["tfidf", "svm", "forest"])


@pytest.fixture(autouse=True)
def small_search(monkeypatch):
    monkeypatch.setattr(forest, "TREES", 8)
    monkeypatch.setattr(grid_search, "FOLDS", 3)


def make_posts(gold, langs="eng", seed=0):
    """Each text holds the cue of each of its labels."""
    random = np.random.default_rng(seed)
    texts = [" ".join([*random.choice(FILLER, 4), *(CUES[i] for i in np.flatnonzero(row))]) for row in gold]
    ids = np.arange(len(gold)).astype(str).astype(object)
    return Posts(ids, np.resize(np.array(langs, object), len(gold)), np.array(texts, object), np.float32(gold))


def coins(rows, labels=2, seed=0):
    return np.random.default_rng(seed).random((rows, labels)) < 0.3


def fit(kind, posts, targets=None, task=TASK, texts=None):
    targets = posts.gold if targets is None else np.float32(targets)
    return MODEL_KINDS[kind].fit(Examples(task, posts, list(texts or posts.texts), targets, 0, True))


def score(model, posts):
    return model.predict_proba(list(posts.texts), posts.langs)


@pytest.mark.parametrize("seed", range(5))
def test_hashed_counts_are_those_of_scikit_learns_analyser(seed, monkeypatch):
    monkeypatch.setattr(ngrams, "BLOCK_ROWS", 7)
    random = np.random.default_rng(seed)
    texts = ["", *("".join(random.choice(list("abİ中😀 \n"), size)) for size in random.integers(25, size=20)), " "]
    analyse = CountVectorizer(analyzer="char_wb", ngram_range=(2, 5)).build_analyzer()
    counts = ngrams.count_ngrams(texts)
    for row, text in enumerate(texts):
        characters = "".join(f" {word}" for word in text.lower().split())
        expected = sorted(Counter([*characters, *analyse(text)]).values())
        np.testing.assert_allclose(np.sort(counts[[row]].data), 1 + np.log(expected), rtol=1e-6)
        assert (counts[[row]] != ngrams.count_ngrams([text])).nnz == 0


def test_the_hashes_that_saved_runs_rely_on_do_not_change():
    assert ngrams.count_ngrams(["é"]).indices.tolist() == [8050, 1106604, 2915007, 3259341, 3578443]


def test_weighting_is_scikit_learns():
    counts = ngrams.count_ngrams([*make_posts(coins(30)).texts, "zzz", ""])
    weighting = ngrams.Weighting.fit(counts)
    assert len(weighting.buckets) == (np.bincount(counts.indices) >= 2).sum()
    expected = TfidfTransformer().fit_transform(counts[:, weighting.buckets])
    np.testing.assert_allclose(weighting.apply(counts).toarray(), expected.toarray(), atol=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_the_solver_agrees_with_scikit_learn_for_each_label(seed):
    random = np.random.default_rng(seed)
    features = sparse.random_array((200, 40), density=0.2, format="csr", dtype=np.float32, rng=random)
    targets = np.float32(features @ random.normal(size=(40, 3)) > [0, 1, 1.5])
    targets[:50, 1] = np.nan
    variance = random.uniform(0.2, 4, (40, 3))
    weights, intercept = fit_logistic(features, *balance(targets), variance, tolerance=1e-4)
    for label, column in enumerate(targets.T):
        known, scaled = ~np.isnan(column), features.toarray() * np.sqrt(variance[:, label])
        reference = LogisticRegression(class_weight="balanced", tol=1e-8).fit(scaled[known], column[known])
        ours = expit(features @ weights[:, label] + intercept[label])
        np.testing.assert_allclose(ours, reference.predict_proba(scaled)[:, 1], atol=2e-3)


@KINDS
def test_a_member_learns_and_reloads_without_pickle_or_text(kind, tmp_path):
    train, test = make_posts(coins(240), ["eng", "spa"]), make_posts(coins(60, seed=1), ["eng", "spa", "und"], seed=1)
    model = fit(kind, train)
    prob = score(model, test)
    assert prob.dtype == np.float32
    assert ((prob >= 0.5) == test.gold).mean() > 0.95
    model.save(tmp_path)
    np.testing.assert_array_equal(score(MODEL_KINDS[kind].load_estimator(tmp_path, TASK), test), prob)
    np.testing.assert_array_equal(score(fit(kind, train), test), prob)
    np.testing.assert_allclose(score(model, test.take(slice(7, 8))), prob[7:8], atol=1e-6)
    assert score(model, test.take(slice(0))).shape == (0, 2)
    for file in tmp_path.iterdir():
        assert file.suffix in (".safetensors", ".json")
        assert b"banan" not in file.read_bytes()


@KINDS
def test_exclusive_classes_sum_to_one(kind):
    posts = make_posts(np.eye(3)[np.arange(90) % 3])
    prob = score(fit(kind, posts, task=TASKS["implicitness"]), posts)
    np.testing.assert_allclose(prob.sum(axis=1), 1, rtol=1e-5)
    np.testing.assert_array_equal(prob.argmax(axis=1), posts.gold.argmax(axis=1))


@KINDS
def test_unknown_cells_are_not_negatives_and_votes_count(kind):
    posts = make_posts(coins(200))
    # Most positives of the first label are unknown, and those of the second have a minority of the votes.
    targets = posts.gold * [1, 0.4]
    targets[(posts.gold[:, 0] == 1) & (np.arange(200) > 50), 0] = np.nan
    assert ((score(fit(kind, posts, targets), posts) >= 0.5) == posts.gold).mean() > 0.93


@KINDS
@pytest.mark.parametrize("texts", [["", " ", ""], ["x", "y y", "\0"], ["same"] * 12])
def test_degenerate_data_gives_probabilities(kind, texts):
    posts = make_posts(np.zeros((len(texts), 3)))
    targets = np.tile(np.float32([0, 1, np.nan]), (len(texts), 1))
    model = fit(kind, posts, targets, custom_task(("never", "always", "unknown")), texts)
    prob = model.predict_proba(["", "same", "新 😀"], np.array(["eng", "und", "zho"], object))
    assert np.isfinite(prob).all()
    assert (prob[:, 0] < 0.5).all()
    assert (prob[:, 1] > 0.5).all()


def test_a_language_has_its_own_model_where_it_has_labels_and_else_the_pooled_one():
    posts = make_posts(coins(420), ["eng"] * 10 + ["spa"] * 10 + ["ita"])
    targets = posts.gold.copy()
    spanish = posts.langs == "spa"
    targets[spanish] = np.c_[1 - targets[spanish, 0], np.full(spanish.sum(), np.nan)]
    langs = np.array(["eng", "spa", "ita", "deu", "und"], object)
    english, spanish, rare, unseen, unknown = fit("tfidf", posts, targets).predict_proba(
        ["the banana copper"] * 5, langs
    )
    assert english[0] > 0.5 > spanish[0]
    assert spanish[1] == unknown[1] > 0.5
    np.testing.assert_array_equal([rare, unseen], [unknown, unknown])


def test_the_search_picks_characters_for_a_script_without_spaces():
    posts = make_posts(coins(90))
    model = fit("svm", posts, texts=[text.replace(" ", "") for text in posts.texts])
    assert model.search["best"]["features"] == "characters"
    assert len(model.search["trials"]) == 2 * len(svm.Svm.grid)


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / tfidf.WEIGHTS).write_bytes(b"not weights")
    with pytest.raises(UserError, match=r"tfidf\.safetensors is damaged"):
        MODEL_KINDS["tfidf"].load_estimator(tmp_path, TASK)


def test_accents_count_the_same_however_they_are_stored():
    from polarkit.data.copies import text_keys
    from polarkit.models.classic.ngrams import count_ngrams

    composed, apart = "la canci\u00f3n del a\u00f1o", "la cancio\u0301n del an\u0303o"
    assert (count_ngrams([composed]) != count_ngrams([apart])).nnz == 0
    assert len(set(text_keys(np.array([composed, apart], object)))) == 1
