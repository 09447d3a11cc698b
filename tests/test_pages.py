"""report.html and errors.html, as a real browser shows them."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from polarkit.shares import shares
from random_splits import EVERY_KIND, random_split
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix, f1_score, precision_score, recall_score
from studies import study

from polarkit.data.posts import Posts
from polarkit.errors import UserError
from polarkit.evaluation.intervals import estimate_splits
from polarkit.reports.comparisons import beside_published, standings
from polarkit.reports.diagnoses import reliability
from polarkit.reports.mistakes import write_mistakes
from polarkit.reports.page import write_report
from polarkit.reports.ranking import rank_rows
from polarkit.tasks import custom_task
from scripts import score

POLAR = EVERY_KIND["polar"]
MARKUP = "\"'><img src=x><script>document.title='ran'</script>{{ 7 * 7 }}&amp;"


def report(path, task, title, splits, *rest):
    write_report(path, task, title, splits, estimate_splits(task, splits), *rest)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    executable = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if executable is None:
        pytest.skip("needs Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable).new_page(viewport={"width": 360, "height": 740})


@pytest.fixture
def show(browser, tmp_path):
    """Write a page and open it on a phone. It must fit the screen, and ask for nothing else."""

    def write_and_open(write, *arguments):
        path = tmp_path / "page.html"
        write(path, *arguments)
        browser.goto(path.as_uri())
        assert browser.evaluate("document.documentElement.scrollWidth") <= 360
        assert browser.locator("script, img, link, iframe, [src], [href]").count() == 0
        assert "url(" not in path.read_text(encoding="utf-8")
        return browser

    return write_and_open


def posts_for(split, texts):
    return Posts(split.ids, split.langs, np.array(texts, dtype=object), split.gold)


def errors(path, task, split, posts):
    write_mistakes(path, rank_rows(task, {"test": posts}, {"test": split}))


def numbers(cells):
    return [int(text.replace(",", "")) for text in cells.all_inner_texts()]


@pytest.mark.parametrize("name", EVERY_KIND)
def test_every_kind_of_task_gets_a_whole_report(show, name):
    task = EVERY_KIND[name]
    splits = {"validation": random_split(task, 7), "test": random_split(task, seed=1)}
    rival = {split: replace(rows, prob=rows.prob[::-1]) for split, rows in splits.items()}
    page = show(report, task, "A run", splits, {"rival": rival})
    metrics = estimate_splits(task, splits)
    for split in ("test", "validation"):
        expected = [f"{part['score']:.3f}".replace("-", "−") for part in metrics[split].values()]
        assert page.locator(".big:visible").all_inner_texts() == expected
        text = page.inner_text("main")
        assert all(heading in text for heading in ("Members and methods", "Confusion", "Reliability", "Collapsed"))
        assert ("full official test set" in text) == (task.shared_task == "polar")
        assert ("With gating" in text) == (name == "polar")
        assert ("Against the votes" in text) == (task.shared_task == "detests")
        page.click("label:text('validation')")
    assert "nan" not in page.content()


def test_cells_gaps_and_confusion_equal_scikit_learn(show):
    split = random_split(POLAR, 300)
    split.prob[split.langs == "spa", 3] = 0
    page = show(report, POLAR, "A run", {"test": split})
    gold, pred, eng = split.gold[:, 1], split.prob[:, 1] >= 0.5, split.langs == "eng"
    cell = page.locator(".heat tr:has(th:text-is('eng')) td").nth(1)
    assert cell.inner_text().split() == [f"{f1_score(gold[eng], pred[eng]):.2f}", f"{gold[eng].sum():.0f}"]
    assert page.locator(".heat tr:has(th:text-is('ita')) td").all_inner_texts()[6:] == ["–"] * 6
    gap = page.locator(".card:has(h3:text-is('All rows')) tbody tr").nth(1).locator("td").all_inner_texts()
    assert gap[:2] == [f"{precision_score(gold, pred):.2f}", f"{recall_score(gold, pred):.2f}"]
    assert numbers(page.locator(".matrix").nth(1).locator("td")) == confusion_matrix(gold, pred).ravel().tolist()
    assert "spa religious" in page.locator("tr:has-text('never predicted')").inner_text()


def test_a_label_that_is_never_predicted_has_no_precision(show):
    task = EVERY_KIND["custom-binary"]
    split = random_split(task)
    page = show(report, task, "A run", {"test": replace(split, prob=split.prob * 0)})
    assert page.locator(".card:has(h3:text-is('All rows')) td").all_inner_texts() == ["undefined", "0.00", "–"]


def test_exclusive_classes_share_one_confusion_matrix(show):
    task = EVERY_KIND["custom-exclusive"]
    split = random_split(task)
    expected = confusion_matrix(split.gold.argmax(axis=1), split.prob.argmax(axis=1), labels=range(4))
    assert numbers(show(report, task, "A run", {"test": split}).locator(".matrix td")) == expected.ravel().tolist()


def test_a_split_without_gold_shows_what_was_predicted(show):
    split = random_split(POLAR)
    splits = {"train": split.take(slice(0)), "test": replace(split, gold=split.gold * np.nan), "validation": split}
    page = show(report, POLAR, "A run", splits)
    assert page.locator("label").all_inner_texts() == ["validation", "test"]
    page.click("label:text('test')")
    assert "no gold labels" in page.inner_text("main")
    assert numbers(page.locator(".heat:visible .strong small")) == (split.prob >= 0.5).sum(axis=0).tolist()


def test_many_labels_all_reach_the_heat_map(show):
    task = custom_task(tuple(f"label{number}" for number in range(50)))
    page = show(report, task, "A run", {"test": random_split(task, langs=["und"])})
    assert (page.locator(".heat td").count(), page.locator("svg").count()) == (50, 36)
    assert "14 are left out" in page.inner_text("main")


def test_names_stay_text_and_the_report_holds_no_id(show):
    task = custom_task((MARKUP, "spam"))
    split = random_split(task, langs=[MARKUP, "eng"])
    splits = {"test": replace(split, ids="private-" + split.ids)}
    page = show(report, task, MARKUP, splits, {MARKUP: splits}, [MARKUP])
    assert page.inner_text("h1") == page.inner_text(".notes li") == page.locator(".heat thead th").nth(1).inner_text()
    assert page.inner_text("h1") == MARKUP
    assert "private-" not in page.content()


@pytest.mark.parametrize("has_probabilities", [True, False])
def test_the_report_for_new_gold_shows_groups_as_text_and_no_row(show, tmp_path, has_probabilities):
    ids, groups = [f"private-{row}" for row in range(8)], [MARKUP] * 4 + ["w" * 200] * 2 + [""] * 2
    gold = pd.DataFrame({"id": ids, "text": "secret", "hate": [1, 1, 0, 0, 1, 0, 0, 0], "target": groups})
    pred = pd.DataFrame({"id": ids, "rude": [1, 0, 1, 0, 0, 0, 1, 0], "prob_rude": [0.3, 0.1] * 4})
    gold.to_csv(tmp_path / "gold.csv", index=False)
    pred.iloc[::-1, : 2 + has_probabilities].to_csv(tmp_path / "pred.csv", index=False)
    flags = ["--labels=hate", "--rename=rude=hate", "--by=target", f"--gold={tmp_path}/gold.csv"]
    page = show(lambda path: score.main([*flags, f"--pred={tmp_path}/pred.csv", f"--output={path}"]))
    assert page.locator(".rates bdi").all_inner_texts() == [MARKUP, "w" * 200, "(blank)", "All rows"]
    rates = " ".join(text.split()[0] for text in page.locator(".rates td").all_inner_texts())
    assert rates == "0.500 0.500 0.500 undefined 0.000 0.000 0.000 undefined 0.500 0.333 0.333 0.400"
    assert page.evaluate("[...document.querySelectorAll('.card')].every(card => card.scrollWidth <= card.clientWidth)")
    assert numbers(page.locator(".matrix td")) == confusion_matrix(gold.hate, pred.rude).ravel().tolist()
    assert ("Reliability" in page.inner_text("main")) == has_probabilities
    assert ("ECE 0.175" in page.inner_text("main")) == has_probabilities
    assert not any(word in page.content() for word in ("private-", "secret", "nan", str(tmp_path)))


def test_intervals_are_paired_and_skip_members_that_lack_a_part():
    split = random_split(POLAR, 300)
    detector = replace(split, prob=np.where(np.arange(12) == 0, split.gold, np.nan))
    tables = standings(POLAR, split, {"twin": split, "detector": detector})
    result, best, twin = tables["polardetect"]
    assert (best.name, twin.difference.low, twin.difference.high) == ("detector", 0, 0)
    assert best.difference.low > 0
    assert result.score.low < result.score.value < result.score.high
    assert [row.name for row in tables["polartype"]] == [None, "twin"]


def test_reliability_equals_scikit_learn():
    split = random_split(POLAR, 500)
    shares, means = calibration_curve(split.gold[:, 0], split.prob[:, 0], n_bins=10)
    np.testing.assert_allclose(np.array(reliability(split, "polarization").bins)[:, :2].T, [means, shares], atol=1e-6)


def test_published_scores_average_to_the_published_headlines():
    langs = "amh arb ben deu eng fas hau hin ita khm mya nep ori pan pol rus spa swa tel tur urd zho"
    ours = {"by_language": dict.fromkeys(langs.split(), 0.5), "interval_by_language": dict.fromkeys(langs.split())}
    scores = {part.name: ours for part in POLAR.subtasks}
    means = [
        (len(rows) - 1, round(rows[-1].reference, 3), round(rows[-1].best, 3))
        for rows in beside_published(POLAR, scores).values()
    ]
    assert means == [(22, 0.796, 0.834), (22, 0.575, 0.652), (18, 0.484, 0.538)]


@pytest.mark.parametrize("name", ["polar", "stereotype", "custom-exclusive"])
def test_errors_are_ranked_by_confidence_and_joined_by_id(show, name):
    task = EVERY_KIND[name]
    split = random_split(task)
    texts = [f"{id_} {MARKUP}\nمرحبا" for id_ in split.ids]
    page = show(errors, task, split, posts_for(split, texts).take(slice(None, None, -1)))
    trusted = task.mask_unreliable(split.gold, split.langs).astype(float)
    worst = {
        text: np.nanmax(abs(gold - prob))
        for text, gold, prob, said in zip(texts, trusted, split.prob, task.decide(split.prob), strict=True)
        if (gold == 1 - said).any()
    }
    assert page.locator(".post:visible").all_inner_texts() == sorted(worst, key=lambda text: -worst[text])[:20]
    assert f"{len(worst)} of 90 rows" in page.inner_text("main")
    assert "label_errors.csv" in page.inner_text("main") and " · test · " in page.locator("article").first.inner_text()
    page.locator("summary").first.click()
    assert page.locator("details[open] .post").first.is_visible()


def test_errors_page_shortens_long_texts_and_shows_context(show):
    task = EVERY_KIND["stereotype"]
    split = random_split(task, 1)
    posts = replace(posts_for(split, ["x" * 100_000]), before=np.array(["What came first"], dtype=object))
    context, text = show(errors, task, replace(split, prob=1 - split.gold), posts).locator(".post:visible").all()
    assert context.inner_text() == "What came first"
    assert text.inner_text().endswith("[98,500 more characters]")


def test_errors_page_without_gold_holds_no_text(show):
    split = random_split(POLAR)
    split = replace(split, gold=split.gold * np.nan)
    page = show(errors, POLAR, split, posts_for(split, ["secret"] * 90))
    assert "no gold labels" in page.inner_text("main")
    assert "secret" not in page.content()


def test_errors_page_needs_the_text_of_every_row(tmp_path):
    split = random_split(POLAR)
    with pytest.raises(UserError, match="no text for id '000'"):
        errors(tmp_path / "errors.html", POLAR, split, posts_for(split, [""] * 90).take(slice(1, None)))
    assert not list(tmp_path.iterdir())


def test_the_page_of_shares_plots_them_and_holds_no_post(show):
    scored, gold = study(3000, rate=0.2)
    scored = scored.rename(columns={"prob_toxic": f"prob_{MARKUP}"}).assign(source=scored.source + MARKUP)
    # April has no labels, so its line must break there.
    labelled = scored[~scored.date.str.startswith("2024-04")].sample(200, random_state=0)
    labelled = labelled[["id", "text"]].assign(**{MARKUP: gold[labelled.index]})
    tables = []
    page = show(lambda path: tables.append(shares(scored, labelled, by="date:month", output=path.with_suffix(".csv"))))
    months, text = tables[0][:-1], page.inner_text("body")
    assert (page.locator(".mark").count(), page.locator(".unchecked").count(), page.locator(".band").count()) == (
        6,
        1,
        2,
    )
    heights = [float(mark.get_attribute("d").split(",")[1][:-2]) for mark in page.locator(".mark").all()]
    assert np.corrcoef(heights, months.share)[0, 1] < -0.9999
    assert f"{tables[0].share.iloc[-1]:.1%}" in text and "simple random sample of 200 posts" in text
    assert MARKUP in text and not any(word in page.content() for word in ("secret", "post_"))

    labelled = scored.sample(200, random_state=0)[["id"]].assign(**{MARKUP: lambda rows: gold[rows.index]})
    page = show(lambda path: shares(scored, labelled, by="source,date:week", output=path.with_suffix(".csv")))
    assert page.locator("svg").count() == 1 + 3 and f"large{MARKUP}" in page.locator("figure h3").all_inner_texts()
    flagged, answers = scored[f"prob_{MARKUP}"][labelled.index] >= 0.5, labelled[MARKUP]
    precision, recall = page.locator("table").last.locator("td").all_inner_texts()[:2]
    assert precision.startswith(f"{precision_score(answers, flagged):.0%}")
    assert recall.startswith(f"{recall_score(answers, flagged):.0%}")
    assert "no intervals are given" in show(lambda path: shares(scored, output=path.with_suffix(".csv"))).content()
