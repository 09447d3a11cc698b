"""Where a row's language comes from: its column, a flag, the layout or its text."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from running import ROOT, predicted, probabilities, read, trained
from safetensors.numpy import load_file, save_file
from test_data_corpus import load, write

import ensemble
import polarkit
from polarkit.data.check import describe
from polarkit.data.languages import normalise, refuse_slip
from polarkit.data.probabilities import Probabilities
from polarkit.data.sources import read_posts
from polarkit.errors import UserError
from polarkit.evaluation.metrics import score_split
from polarkit.models.language_id import Identifier, _grams
from polarkit.settings.config import ReadOptions
from polarkit.storage.records import weights_hash

SAMPLE = ROOT / "examples" / "sample"


def sample(split, *langs):
    return pd.concat(pd.read_csv(SAMPLE / split / f"{lang}.csv").assign(lang=lang) for lang in langs)


def saved(frame, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    frame.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("languages")
    return trained(folder / "run", task="polardetect", data=SAMPLE, model="tfidf", languages="eng,deu,spa")


@pytest.mark.parametrize(
    ("files", "given", "wanted"),
    [
        ("pol", "pol.csv", "und"),
        ("pol", "", "und"),
        ("eng pol", "pol.csv", "und"),
        ("mar may", "", "und und"),
        ("apr jan mar may", "", "und und und und"),
        ("hr it", "", "und und"),
        ("art eco pol", "", "und und und"),
        ("eng notes spa", "", "und und und"),
        ("train/mar train/may", "train", "und und"),
        ("eng pol", "", "eng pol"),
        ("de it", "", "deu ita"),
        ("ca ga ny or tx", "", "und und und und und"),
        ("en fr pt-br", "", "eng fra und"),
        ("arq ary hau pcm twi", "", "und und hau und twi"),
        ("hin mar", "", "hin mar"),
        ("test/pol", "test", "pol"),
        ("test/eng test/pol", "test/pol.csv", "pol"),
    ],
)
def test_a_name_counts_only_where_the_layout_is_one_file_a_language(tmp_path, files, given, wanted):
    for name in files.split():
        write(tmp_path / f"{name}.csv", ["text"], [name])
    assert " ".join(read_posts(str(tmp_path / given), None, ReadOptions()).langs) == wanted


def test_a_file_of_polars_own_keeps_its_language_anywhere(tmp_path):
    for name, wanted in (("pol", "pol"), ("spa", "und")):
        path = write(tmp_path / f"{name}.csv", ["id", "text"], ["pol_" + "0" * 32, "a"])
        assert read_posts(str(path), None, ReadOptions()).langs.tolist() == [wanted]


def test_a_name_that_is_passed_over_is_remarked_on(tmp_path, caplog):
    read_posts(str(write(tmp_path / "eng.csv", ["text", "lang"], ["a", "de"])), None, ReadOptions())
    assert not caplog.text
    read_posts(str(write(tmp_path / "eng.csv", ["text"], ["a"])), None, ReadOptions())
    assert "eng.csv is not taken for a language. If it is one, pass --language" in caplog.text


def test_a_column_wins_over_the_flag_and_the_flag_over_the_name(tmp_path):
    path = write(tmp_path / "test" / "pol.csv", ["text", "lang"], ["a", "de"], ["b", ""], ["c", "und"])
    assert read_posts(str(path), None, ReadOptions(language="English")).langs.tolist() == ["deu", "eng", "eng"]


def test_english_posts_score_the_same_under_any_name(run, tmp_path):
    wanted = predicted(run, SAMPLE / "test" / "eng.csv")
    for name in ("spa.csv", "pol.csv", "posts.csv"):
        path = shutil.copy(SAMPLE / "test" / "eng.csv", tmp_path / name)
        pd.testing.assert_frame_equal(predicted(run, path, language="en"), wanted)
        assert np.isclose(probabilities(predicted(run, path)), probabilities(wanted)).mean() > 0.8


def test_names_and_codes_are_one_language():
    spelt = ["French", "fr", "FRA", "fre", "Français", "francés", "fr-CA", "French."]
    assert set(map(normalise, spelt)) == {"fra"}
    names = "Odia Persian Farsi Chinese Mandarin Arabic Swahili Burmese Nepali Punjabi Deutsch Thai"
    assert " ".join(map(normalise, names.split())) == "ori fas fas zho zho arb swa mya nep pan deu tha"
    own = ["Roman Urdu", "Hinglish", "English/Spanish"]
    assert list(map(normalise, own)) == [name.lower() for name in own]
    for name in (*own, "Spanglish", "Singlish", "Denglish", "Portuguese_BR"):
        refuse_slip(name, "")


def test_a_misspelt_language_is_refused_everywhere_and_ones_own_is_announced(run, tmp_path, caplog):
    rows = [[f"post {n}", n % 2, "Roman Urdu"] for n in range(20)]
    path = write(tmp_path / "a.csv", ["text", "x", "lang"], *rows)
    assert set(load(path, "--labels", "x").train.langs) == {"roman urdu"} and "no known language" in caplog.text
    with pytest.raises(UserError, match=r"--language: 'englsh' is no language\. If it means English"):
        load(path, "--labels", "x", "--language", "englsh")
    for options in ({"language": "englsh"}, {"languages": "eng,englsh"}, {"language": "roman urdu"}):
        with pytest.raises(SystemExit, match="is no language"):
            predicted(run, path, **options)
    for languages in ("englsh", ["englsh"]):
        with pytest.raises(UserError, match="If it means English"):
            polarkit.load(run).predict(["a"], languages)
    with pytest.raises(UserError, match="line 22, column 'lang': 'Spnaish' is no language"):
        load(write(path, ["text", "x", "lang"], *rows, ["b", 0, "Spnaish"]), "--labels", "x")


def test_what_was_stored_for_a_spelt_out_language_still_serves_it(tmp_path):
    """Release 0.2 kept "French" as the language "french". The frozen run's Spanish stands in for it."""
    folder = shutil.copytree(Path(__file__).parent / "format1", tmp_path / "copy")
    ensemble.main([str(folder / "run"), "--output_dir", str(tmp_path / "both")])
    models = (folder / "run", tmp_path / "both")
    wanted = [polarkit.load(model).predict(["Los odio a todos."], "spa") for model in models]

    for file in (folder / "run").rglob("*.safetensors"):
        save_file({key.replace("spa.", "french."): value for key, value in load_file(file).items()}, file)
    for file in (folder / "run").rglob("*.parquet"):
        pd.read_parquet(file).replace({"lang": {"spa": "french"}}).to_parquet(file)
    record = read(folder / "run", "run") | {"languages": ["eng", "french"], "weights_hash": weights_hash(models[0])}
    (folder / "run" / "run.json").write_text(json.dumps(record))
    ensemble.main([str(folder / "run"), "--output_dir", str(tmp_path / "both"), "--overwrite_output_dir"])
    record = tmp_path / "both" / "ensemble.json"
    assert '"fra"' in record.read_text()
    record.write_text(record.read_text().replace('"fra"', '"french"'))
    for model, before in zip(models, wanted, strict=True):
        for name in ("French", "fr"):
            assert polarkit.load(model).predict(["Los odio a todos."], name) == [pytest.approx(before[0])]


def test_rows_without_a_language_are_identified_among_the_trained_ones(run, tmp_path, capsys):
    posts = sample("test", "eng", "deu", "spa")
    ensemble.main([str(run), "--output_dir", str(tmp_path / "both")])
    for model in (run, tmp_path / "both"):
        wanted = predicted(model, saved(posts, tmp_path / "with.csv"))
        capsys.readouterr()
        found = predicted(model, saved(posts.drop(columns="lang"), tmp_path / "without.csv"))
        assert np.isclose(probabilities(found), probabilities(wanted)).mean() > 0.9
        assert re.search(r"4\d of 48 rows name no language, and were identified as", capsys.readouterr().err)


def test_wordless_rows_stay_unknown_and_are_not_foreign(run):
    texts = np.array(["", "😀 123", "https://example.org", "Die Leute aus dem Dorf sind nicht zu Hause."], object)
    langs, likeness = Identifier.load([run]).identify(texts)
    assert langs.tolist() == ["und", "und", "und", "deu"] and (likeness >= 1).all()


@pytest.mark.parametrize("trained_with_languages", [True, False])
@pytest.mark.parametrize("input_has_languages", [True, False])
def test_rows_in_an_unseen_language_are_counted(tmp_path, capsys, caplog, trained_with_languages, input_has_languages):
    english = sample("train", "eng").drop(columns=[] if trained_with_languages else "lang")
    run = trained(tmp_path / "run", data=saved(english, tmp_path / "a.csv"), labels="polarization", model="tfidf")
    posts = pd.concat([sample("train", "eng")[:20], sample("test", "zho")])
    posts = posts.drop(columns=[] if input_has_languages else "lang")
    capsys.readouterr()
    predicted(run, saved(posts[:20], tmp_path / "b.csv"))
    assert "note" not in capsys.readouterr().err
    predicted(run, saved(posts, tmp_path / "b.csv"))
    polarkit.load(run).predict(posts)
    for said in (capsys.readouterr().err, caplog.text):
        assert re.search("16 of 36 rows .*never saw", said)


def test_a_few_rows_in_another_script_are_counted_among_many(run, caplog):
    english, chinese = (sample("train", lang).text.tolist() for lang in ("eng", "zho"))
    polarkit.load(run).predict(english * 4 + chinese[:3])
    assert "3 of 195 rows look unlike" in caplog.text


def test_a_run_without_an_identifier_says_so(tmp_path, capsys):
    run = shutil.copytree(Path(__file__).parent / "format1" / "run", tmp_path / "run")
    predicted(run, write(tmp_path / "a.csv", ["text", "lang"], ["a", ""], ["b", "zho"], ["c", "en"]))
    said = capsys.readouterr().err
    assert "without a language identifier, so 1 of 3 rows" in said and "never saw (zho 1)" in said


def test_the_data_check_counts_held_out_rows_in_a_language_that_train_lacks(tmp_path):
    saved(sample("train", "eng"), tmp_path / "train.csv")
    saved(sample("test", "eng", "zho"), tmp_path / "test.csv")
    assert "16 test rows are in a language that train lacks: zho" in describe(load(tmp_path, "--task", "polardetect"))


def test_real_polar_without_languages_is_decided_nearly_the_same(tmp_path, shared_data):
    run = trained(tmp_path / "run", task="polar", data=shared_data / "polar", model="tfidf", max_train_samples=22_000)
    ensemble.main([str(run), "--output_dir", str(tmp_path / "both")])
    model = polarkit.load(tmp_path / "both")
    posts = read_posts(str(shared_data / "polar-test-full"), model.task, ReadOptions())
    labels = list(model.task.labels)
    told, untold = (pd.DataFrame(model.predict(posts.texts, langs))[labels].to_numpy() for langs in (posts.langs, None))
    assert (told != untold).mean() < 0.02
    scores = (score_split(model.task, Probabilities.of(posts, model.task.labels, own)) for own in (told, untold))
    for before, after in zip(*map(dict.values, scores), strict=True):
        assert abs(before["score"] - after["score"]) < 0.003


def test_the_identifier_keeps_nothing_that_one_text_alone_holds():
    def fitted(secret):
        posts = read_posts(str(SAMPLE / "train"), None, ReadOptions())
        posts.texts[0] = secret
        return Identifier.fit(posts).by_language

    one, other = fitted("Жюль"), fitted("Ψωμί")
    for lang, arrays in one.items():
        np.testing.assert_array_equal(arrays["profile_buckets"], other[lang]["profile_buckets"])
    shared = set(np.concatenate([arrays["buckets"] for arrays in one.values()]))
    assert len(shared & set(_grams(np.array(["Жюль"], object))[0].indices)) <= 2
