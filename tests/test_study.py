"""sample.py and shares.py, as an analyst uses them."""

import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest
from polarkit.sample import main as sample_command
from polarkit.sample import sample
from polarkit.shares import main as shares_command
from polarkit.shares import shares
from running import flags, python
from studies import answered, study

from polarkit.errors import UserError

SCORED, GOLD = study(6000)
SHEET = sample(SCORED, rows=300, by=["source"])
LABELLED = answered(SHEET, GOLD)
FIGURES = ["posts", "labelled", "share", "low", "high"]
CLEAN = shares(SCORED, LABELLED, by=["source"])


def width(table):
    return (table.high - table.low).iloc[-1]


def holds(table, truth):
    return table.low.iloc[-1] <= truth <= table.high.iloc[-1]


def test_a_sample_shows_no_prediction_and_is_spread_over_the_groups():
    assert list(SHEET.columns) == ["id", "text", "source", "toxic", "chance"] and SHEET.toxic.isna().all()
    assert SHEET.id.is_unique and len(SHEET) == 300 and 50 <= (SHEET.source == "small").sum() <= 54
    assert (1 / SHEET.chance).sum() == pytest.approx(len(SCORED), rel=0.03)
    pd.testing.assert_frame_equal(SHEET, sample(SCORED, rows=300, by="source", seed=0))
    assert SHEET.id.isin(sample(SCORED, rows=300, by="source", seed=1).id).mean() < 0.3


def test_shares_have_a_row_for_each_group_and_one_for_all():
    assert list(CLEAN.columns) == ["source", "label", *FIGURES]
    assert CLEAN.source.fillna("").tolist() == ["large", "middling", "small", ""]
    assert CLEAN.posts.tolist() == [*SCORED.groupby("source").size(), 6000] and CLEAN.labelled.iloc[-1] == 300
    truth = np.r_[pd.Series(GOLD).groupby(SCORED.source).mean(), GOLD.mean()]
    assert ((CLEAN.low <= truth) & (truth <= CLEAN.high)).all()
    assert CLEAN.share[:3] @ CLEAN.posts[:3] / 6000 == pytest.approx(CLEAN.share[3], abs=0.005)


def test_small_groups_are_covered_though_the_model_is_wrong_in_one():
    scored, gold = study(1500, seed=1)
    wrong = scored.source == "middling"
    scored["prob_toxic"] = np.where(wrong, 0.002, scored.prob_toxic)
    truth = np.r_[pd.Series(gold).groupby(scored.source).mean(), gold.mean()]
    covered = []
    for seed in range(60):
        found = shares(scored, answered(sample(scored, 45, by="source", seed=seed), gold), by="source")
        covered.append((found.low <= truth + 1e-9) & (truth <= found.high + 1e-9))
    assert np.mean(covered, axis=0).min() >= 0.9 and np.mean(covered) >= 0.94


def test_without_labels_a_share_is_the_models_mean_and_unchecked(caplog):
    found = shares(SCORED, by="date:month")
    assert found.date[:6].tolist() == [f"2024-0{month}" for month in range(1, 7)]
    np.testing.assert_allclose(found.share[:6], SCORED.prob_toxic.groupby(SCORED.date.str[:7]).mean(), rtol=1e-6)
    assert found[["low", "high"]].isna().all(axis=None) and not found.labelled.any() and "unchecked" in caplog.text
    pd.testing.assert_frame_equal(found, shares(SCORED, SHEET, by="date:month"))


def test_a_group_that_was_passed_over_is_unchecked_and_widens_the_whole(caplog):
    gold = np.where(SCORED.source == "middling", 1, GOLD)
    labelled = answered(SHEET, gold)
    found = shares(SCORED, labelled.assign(toxic=labelled.toxic.where(labelled.source != "middling")), by="source")
    assert found.labelled[1] == 0 and np.isnan(found.low[1]) and holds(found, gold.mean())
    assert "too many to have been missed by chance" in caplog.text


def test_blank_answers_are_left_out_even_if_one_group_has_more():
    gold = np.where(SCORED.source == "middling", 1, GOLD)
    labelled = answered(SHEET, gold)
    kept = (labelled.source != "middling") | (labelled.index % 5 == 0)
    found = shares(SCORED, labelled.assign(toxic=labelled.toxic.where(kept)), by="source")
    assert found.labelled.iloc[-1] == kept.sum() and holds(found, gold.mean())
    np.testing.assert_allclose(found[FIGURES], shares(SCORED, labelled[kept], by="source")[FIGURES])


def test_blanks_that_mean_no_are_refused_until_the_user_says_so():
    only_yes = LABELLED.assign(toxic=LABELLED.toxic.where(LABELLED.toxic == 1))
    with pytest.raises(UserError, match=r"only yeses and blanks.*--blank_is_zero"):
        shares(SCORED, only_yes)
    pd.testing.assert_frame_equal(shares(SCORED, only_yes, by="source", blank_is_zero=True), CLEAN)
    with pytest.raises(UserError, match="only yeses and blanks after its first rows"):
        shares(SCORED, pd.concat([LABELLED[:8], only_yes[8:]]))
    # The labeller asked the second question only where the first answer was yes.
    second = LABELLED.assign(threat=(LABELLED.index % 2).where(LABELLED.toxic == 1))
    with pytest.raises(UserError, match="whether 'threat' is blank depends on the answer for 'toxic'"):
        shares(SCORED.assign(prob_threat=0.1), second)


def test_a_second_round_narrows_the_interval_in_one_file_or_two():
    first, second = (answered(sample(SCORED, rows, seed=seed), GOLD) for rows, seed in ((300, 0), (60, 1)))
    both = shares(SCORED, [first, second])
    assert first.id.isin(second.id).any() and both.labelled[0] == pd.concat([first, second]).id.nunique()
    assert width(both) < width(shares(SCORED, first)) and holds(both, GOLD.mean())
    pd.testing.assert_frame_equal(shares(SCORED, pd.concat([first, second])), both)
    assert holds(shares(SCORED, pd.concat([first, second]).sort_values("text")), GOLD.mean())
    # A post that comes up again needs no second answer, and the same answers twice say no more than once.
    pd.testing.assert_frame_equal(
        shares(SCORED, [first, second.assign(toxic=second.toxic.where(~second.id.isin(first.id)))]), both
    )
    pd.testing.assert_frame_equal(shares(SCORED, [first, first]), shares(SCORED, first))


def test_a_sample_that_was_shared_among_labellers_is_still_one_round():
    parts = [own for _, own in LABELLED.groupby("source")]
    pd.testing.assert_frame_equal(shares(SCORED, parts), shares(SCORED, LABELLED))
    pd.testing.assert_frame_equal(shares(SCORED, pd.concat(parts)), shares(SCORED, LABELLED))


def test_a_sample_that_stands_for_only_some_posts_is_refused_unless_by_tells_which(caplog):
    early = SCORED.assign(part=np.where(SCORED.index < 3000, "early", "late"))
    whole, half = (answered(sample(posts, 300, seed=1), GOLD) for posts in (early, early[:3000]))
    for labelled in (half, [whole, half]):
        with pytest.raises(UserError, match="no random sample"):
            shares(early, labelled)
        assert holds(shares(early, labelled, by="part"), GOLD.mean())
    with pytest.raises(UserError, match="no random sample"):
        shares(SCORED, answered(SCORED.nlargest(100, "prob_toxic"), GOLD))
    with pytest.raises(UserError, match="has another text"):
        shares(SCORED.assign(text="another export"), LABELLED)
    caplog.clear()
    assert holds(shares(SCORED, whole[:150]), GOLD.mean()) and "do not add up" in caplog.text


def test_a_small_group_whose_many_rows_are_all_blank_may_have_any_share():
    rare, gold = study(6000, rate=0.01)
    gold = np.where(rare.source == "small", 1, gold)
    labelled = answered(sample(rare, 300, by="source"), gold)
    found = shares(rare, labelled.assign(toxic=labelled.toxic.where(labelled.source != "small")), by="source")
    assert found.high.iloc[-1] > 0.025 > found.share.iloc[-1] and holds(found, gold.mean())


def test_copies_of_a_text_without_ids_go_to_their_own_dates():
    scored = SCORED.sort_values("date").assign(text=lambda rows: rows.text.where(rows.index % 3 > 0, "RT viral 0"))
    plain = answered(scored.sample(300, random_state=0), GOLD)
    wanted = plain.groupby(plain.date.str[:7]).size().tolist()
    assert shares(scored, plain[["text", "date", "toxic"]], by="date:month").labelled[:6].tolist() == wanted
    assert shares(scored, plain[["text", "toxic"]], by="date:month").labelled[:6].max() < 75


def test_a_sample_is_shuffled_even_if_its_ids_are_all_alike():
    sheet = sample(SCORED.assign(id="NA"), 300)
    assert abs(np.corrcoef(SCORED.set_index("text").prob_toxic[sheet.text], sheet.index)[0, 1]) < 0.2


def test_a_plain_random_sample_needs_only_ids_or_texts_and_a_census_is_exact():
    plain = answered(SCORED.sample(200, random_state=0), GOLD)
    by_id = shares(SCORED, plain[["id", "toxic"]])
    pd.testing.assert_frame_equal(shares(SCORED, plain[["text", "toxic"]]), by_id)
    assert holds(by_id, GOLD.mean()) and width(by_id) < 0.1
    whole = shares(SCORED[:50], answered(sample(SCORED[:50], 99), GOLD))
    assert whole[["share", "low", "high"]].to_numpy() == pytest.approx(GOLD[:50].mean())


@pytest.mark.parametrize("ids", ["long", "zeros", "formulas"])
def test_a_sample_that_a_spreadsheet_saved_again_gives_the_same(ids, tmp_path):
    number = pd.Series(range(len(SCORED)))
    made = {"long": (1_750_000_000_000_000_000 + number * 10**11), "zeros": number, "formulas": number}[ids].astype(str)
    made = {"long": made, "zeros": made.str.zfill(5), "formulas": "-x" + made}[ids]
    # Every text has a retweet, in the same group.
    scored = SCORED.assign(id=made, text="@ann é\n" + SCORED.text)
    scored.iloc[3000:, 1:] = scored.iloc[:3000, 1:].to_numpy()
    scored.to_csv(tmp_path / "scored.csv", index=False)
    sample_command([str(tmp_path / "scored.csv"), *flags(rows=100, by="date:month", output=tmp_path / "s.csv")])
    labelled = answered(pd.read_csv(tmp_path / "s.csv", dtype={"id": str}), GOLD)
    assert labelled.text.str.startswith("'@").all()
    clean = shares(tmp_path / "scored.csv", labelled, by="source")

    saved = {"long": lambda own: f"{float(own):.5E}".replace(".", ","), "zeros": int, "formulas": lambda own: own[1:]}
    resaved = labelled.assign(id=labelled.id.map(saved[ids]), text=labelled.text.str[1:].str.replace("\n", "\r\n"))
    resaved = resaved.assign(toxic=resaved.toxic.map({0: "FALSCH", 1: "WAHR"}), date="Jan 24").sort_values("chance")
    resaved.to_csv(tmp_path / "again.csv", sep=";", decimal=",", encoding="cp1252", index=False)
    found = shares(tmp_path / "scored.csv", tmp_path / "again.csv", by="source", encoding="cp1252")
    pd.testing.assert_frame_equal(found, clean)


def test_a_workbook_keeps_text_as_text_and_reads_back(tmp_path, capsys):
    odd = ["=1+1 ", "<r>a</r> ", "http://x.y/ ", "\x01 "]
    scored = SCORED.assign(id=10**18 + SCORED.index, text=np.resize(odd, len(SCORED)) + SCORED.text)
    scored.to_parquet(tmp_path / "scored.parquet")
    path = tmp_path / "to_label.xlsx"
    sheet = sample(tmp_path / "scored.parquet", 40, output=path)
    book = openpyxl.load_workbook(path)
    rows = list(book.active.iter_rows(min_row=2))
    assert {cell.data_type for row in rows for cell in row[:2]} == {"s"} and sheet.id.dtype == np.int64
    for row in rows:
        row[2].value = GOLD[int(row[0].value) - 10**18]
    book.save(path)
    shares_command([str(tmp_path / "scored.parquet"), *flags(labelled=path, output=tmp_path / "shares.csv")])
    wanted = shares(scored, answered(sheet, GOLD))
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "shares.csv"), wanted, check_dtype=False)
    assert f"{wanted.share[0]:.1%}" in capsys.readouterr().out and (tmp_path / "shares.html").exists()


def test_answers_are_never_overwritten(tmp_path):
    path = tmp_path / "to_label.csv"
    for seed in (0, 1):
        sheet = sample(SCORED, 20, by="source", seed=seed, output=path)
    sheet.assign(toxic=[1] + [None] * 19).to_csv(path, index=False)
    before = path.read_bytes()
    with pytest.raises(UserError, match="may hold someone's answers"):
        sample(SCORED, 20, by="source", output=path)
    with pytest.raises(UserError, match="would replace the input"):
        shares(SCORED, path, output=path)
    with pytest.raises(UserError, match="may hold someone's answers"):
        shares(SCORED, output=path)
    assert path.read_bytes() == before


def test_exclusive_classes_add_up_to_one_however_they_are_marked():
    random = np.random.default_rng(0)
    prob = random.dirichlet([0.6, 0.3, 0.05], len(SCORED))
    gold = pd.Series(np.array(["a", "b", "c"])[random.multinomial(1, prob).argmax(axis=1)], SCORED.id)
    scored = SCORED[["id", "text", "source"]].assign(prob_a=prob[:, 0], prob_b=prob[:, 1], prob_c=prob[:, 2])
    sheet = sample(scored, 200, by="source")
    named = gold[sheet.id].to_numpy()
    ones = sheet.assign(**{name: np.where(named == name, 1, np.nan) for name in "abc"})
    found = shares(scored, ones, by="source")
    np.testing.assert_allclose(found.groupby("source", dropna=False).share.sum(), 1)
    assert all(holds(own, (gold == name).mean()) for name, own in found.groupby("label"))
    pd.testing.assert_frame_equal(shares(scored, sheet.assign(tone=named), by="source"), found)
    only_a = sheet.assign(a=0)
    assert shares(scored, only_a).iloc[0].equals(shares(scored, only_a, labels="a").iloc[0])
    with pytest.raises(UserError, match="exactly one of a, b, c"):
        shares(scored, ones.assign(a=1))


def test_posts_for_training_are_uncertain_and_varied_and_give_no_shares():
    random = np.random.default_rng(0)
    texts = ["".join(random.choice(list("abcdefghij "), 40)) for _ in range(len(SCORED))]
    scored = SCORED.assign(text=texts, lang="eng")
    # The most uncertain posts of all are one post's retweets, some with a word added.
    scored.loc[:99, ["prob_toxic", "text"]] = [
        [0.5, f"RT one viral post that everyone shared {row % 9}"] for row in range(100)
    ]
    picked = sample(scored, 60, by="source", **{"for": "training"})
    assert list(picked.columns) == ["id", "text", "lang", "source", "toxic", "chance", "drawn_for"]
    assert len(picked) == 60 and picked.text.str.startswith("RT").sum() <= 1 and (picked.source == "small").sum() >= 10
    assert scored.set_index("id").prob_toxic[picked.id].between(0.25, 0.75).mean() > 0.85
    with pytest.raises(UserError, match="picked --for training"):
        shares(scored, picked.assign(toxic=0))
    with pytest.raises(UserError, match="not a chance"):
        shares(scored, picked.assign(toxic=0).drop(columns="drawn_for"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sample(SCORED.drop(columns="text")), "--keep_columns text"),
        (lambda: sample(SCORED.drop(columns="prob_toxic")), "no column such as prob_toxic"),
        (lambda: sample(SCORED, labels="spam"), "no column prob_spam. Its labels are: toxic"),
        (lambda: sample(SCORED, output="a.pdf"), "no extension"),
        (lambda: shares(SCORED[:9], by="text"), "holds the posts themselves"),
        (lambda: shares(SCORED.assign(prob_toxic=SCORED.prob_toxic * 2)), "row .* is not a probability"),
        (lambda: shares(SCORED[:100], LABELLED), "no post in `scored` has this row's id"),
        (
            lambda: shares(SCORED.assign(id="a"), pd.DataFrame({"id": ["a"], "toxic": [0]})),
            "6,000 posts .* have the id",
        ),
        (lambda: shares(SCORED, LABELLED.rename(columns={"toxic": "rude"})), "no column for any of the model's labels"),
        (lambda: shares(SCORED, LABELLED.assign(toxic="maybe")), "row 1, column 'toxic': 'maybe' is not a label"),
        (lambda: shares(SCORED, LABELLED.assign(chance=0)), "row 1, column 'chance'"),
        (lambda: shares(SCORED, LABELLED.assign(id=datetime.date.min, text="")), "no post"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(UserError, match=message):
        call()


@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ",", "encoding": "utf-8-sig"}, {"encoding": "utf-16"}])
def test_a_scored_table_in_any_dialect_gives_the_same(options, tmp_path):
    SCORED.to_csv(tmp_path / "scored.csv", index=False, **options)
    pd.testing.assert_frame_equal(shares(tmp_path / "scored.csv", LABELLED, by="source"), CLEAN)


def test_neither_command_imports_torch(tmp_path):
    SCORED[:500].to_csv(tmp_path / "scored.csv", index=False)
    program = f"""
import sys
from polarkit import sample, shares
for purpose in ("training", "shares"):
    sample.main([r"{tmp_path}/scored.csv", "--for", purpose, "--rows", "9", "--output", r"{tmp_path}/s.xlsx"])
shares.main([r"{tmp_path}/scored.csv", "--labelled", r"{tmp_path}/s.xlsx", "--output", r"{tmp_path}/out.csv"])
print({{"torch", "transformers", "sklearn"}} & set(sys.modules))
"""
    assert python("-c", program).stdout.endswith("set()\n")


def test_the_page_leaves_out_a_view_that_the_sample_cannot_give(tmp_path):
    scored = SCORED.assign(part=np.where(SCORED.index < 3000, "early", "late"))
    rounds = [answered(sample(posts, 300, seed=1), GOLD) for posts in (scored, scored[:3000])]
    # By month alone, the second round would pass for a sample of both parts.
    shares(scored, rounds, by="part,date:month", output=tmp_path / "shares.csv")
    page = (tmp_path / "shares.html").read_text()
    assert "<bdi>part</bdi>" in page and "<bdi>part and month</bdi>" in page and "<bdi>month</bdi>" not in page
