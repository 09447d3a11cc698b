"""Cards against the loopback Hub: what it refuses and when that is found, and repos that its own form has made."""

import pandas as pd
import pytest
from huggingface_hub import HfApi, RepoCard
from pushing import DATASET, MODEL, assert_hub_has, finished_run, flags

import polarkit
from polarkit import upload
from polarkit.data.corpus import load_corpus
from polarkit.errors import UserError
from polarkit.settings.config import TrainConfig
from polarkit.settings.fields import from_keywords
from train import train

POSTS = pd.DataFrame(
    {
        "text": [f"{'rude' if row % 2 else 'kind'} post {row * 'x'}" for row in range(60)],
        "lang": ["jp", "cn", "en"] * 20,
        "toxic": [0, 1] * 30,
    }
)
MIT = b"---\nlicense: mit\n---\n"


def metadata(repo):
    return RepoCard(repo.files["README.md"].decode()).data.to_dict()


@pytest.mark.parametrize("line", ["language: [jp]", "language: cn", "license: mine", "base_model: /models/a", "a: ["])
def test_the_test_hub_refuses_what_the_real_one_does(hub, line):
    hub.add("alice/run", {})
    with pytest.raises(ValueError, match="Invalid metadata"):
        HfApi().upload_file(path_or_fileobj=f"---\n{line}\n---\n".encode(), path_in_repo="README.md", repo_id=MODEL[1])


def test_a_run_is_pushed_with_its_users_own_names_for_languages(hub, tmp_path):
    train(POSTS, labels="toxic", model="tfidf", output_dir=tmp_path / "run", push_to_hub=True, hub_model_id="alice/run")
    assert metadata(hub.repos[MODEL])["language"] == ["eng"]
    assert b"cn, eng, jp" in hub.repos[MODEL].files["README.md"]
    assert len(polarkit.load("alice/run").predict(["rude post"], ["jp"])) == 1


def test_the_metadata_is_checked_before_training(hub, tmp_path, monkeypatch):
    corpus = load_corpus(from_keywords(TrainConfig, {"data": POSTS, "labels": "toxic"}))
    with pytest.raises(UserError, match=r"model's card: .base_model.*Train without --push_to_hub"):
        upload.check_push(flags(), tmp_path / "new", corpus, "/models/encoder")
    assert not hub.repos
    upload.check_push(flags("--license", "my own"), tmp_path / "new", corpus, "bob/encoder@v1")
    assert set(hub.repos) == {MODEL, DATASET}
    monkeypatch.setattr("hub_server.language_codes", set)
    with pytest.raises(UserError, match=r'"eng" is not valid'):
        upload.check_push(flags(), tmp_path / "new", corpus)


@pytest.mark.parametrize(("edit", "reason"), [("- jp", "ISO 639"), ("- [", "Invalid YAML")])
def test_a_card_that_the_hub_refuses_stops_the_push_before_the_dataset(hub, tmp_path, edit, reason):
    readme = finished_run(tmp_path / "run") / "README.md"
    card = readme.read_text()
    readme.write_text(card.replace("- eng", edit))
    with pytest.raises(UserError, match=f"{reason}.*Correct the top of {readme}"):
        upload.push(flags(), readme.parent)
    assert not hub.repos
    readme.write_text(card)
    upload.push(flags(), readme.parent)
    assert_hub_has(readme.parent)


@pytest.mark.parametrize(
    "files",
    [
        {"README.md": MIT},
        {"README.md": b"---\r\nlicense: mit\r\n---\r\n"},
        {"README.md": b"---\nlicense: other\nlicense_name: ours\nlicense_link: LICENSE\n---\n", "LICENSE": b"Terms"},
    ],
)
def test_a_repo_from_the_hubs_form_is_new_and_keeps_its_licence(hub, tmp_path, files):
    repos = [hub.add(name, files, kind, private=True) for kind, name in (MODEL, DATASET)]
    licence, run = metadata(repos[0]), finished_run(tmp_path / "run", licence=None)
    upload.check_push(flags(), tmp_path / "new")
    upload.push(flags(), run)
    heads = [repo.refs["main"] for repo in repos]
    upload.push(flags(), run)
    assert [repo.refs["main"] for repo in repos] == heads
    for repo in repos:
        assert metadata(repo).items() >= licence.items()
        assert repo.files.get("LICENSE") == files.get("LICENSE")
    assert metadata(repos[0])["pipeline_tag"] == "text-classification"
    assert b'model = "alice/run"' in repos[0].files["README.md"]
    assert_hub_has(run)


def test_a_card_in_another_encoding_is_named(hub, tmp_path):
    run = finished_run(tmp_path / "run")
    (run / "README.md").write_bytes("Modèle".encode("cp1252"))
    with pytest.raises(UserError, match=r"README\.md is not in UTF-8"):
        upload.push(flags(), run)


def test_the_datas_licence_prevails_over_the_forms_with_a_note(hub, tmp_path, caplog):
    repo = hub.add("alice/run", {"README.md": MIT}, private=True)
    upload.push(flags(), finished_run(tmp_path / "run"))
    assert metadata(repo)["license"] == "cc-by-4.0"
    assert "cc-by-4.0, replaces mit in the model alice/run" in caplog.text


@pytest.mark.parametrize(
    "files",
    [
        {"README.md": MIT + b"My notes"},
        {"README.md": b"---\nlicense: mit\ntags: [mine]\n---\n"},
        {"README.md": b"---\n- a list\n---\n"},
        {"README.md": MIT, "notes.txt": b"Mine"},
    ],
)
def test_anything_more_is_other_work_whose_licence_goes_with_it(hub, tmp_path, files):
    repo, run = hub.add("alice/run", files, private=True), finished_run(tmp_path / "run", licence=None)
    with pytest.raises(UserError, match="already holds other work"):
        upload.push(flags(), run)
    upload.push(flags("--hub_overwrite"), run)
    assert "license" not in metadata(repo)
