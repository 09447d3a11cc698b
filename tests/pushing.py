"""A small finished run to push, and a check of what the Hub then holds."""

import argparse
import shutil

import numpy as np

from polarkit.data.probabilities import Probabilities, write_probabilities
from polarkit.models.runs import Run
from polarkit.reports.cards import write_run_card
from polarkit.settings.config import OutputOptions
from polarkit.settings.flags import add_flags, config_from
from polarkit.storage.files import content_hash, write_json
from polarkit.storage.hub import model_source, probabilities_hash, probabilities_source
from polarkit.storage.output_folder import OutputFolder
from polarkit.tasks import TASKS

MODEL, DATASET = ("model", "alice/run"), ("dataset", "alice/run-probabilities")


def finished_run(folder, seed=0, splits=("validation", "test"), licence="CC BY 4.0"):
    """A run whose weights are only a seed's bytes: nothing here loads them."""
    task, random = TASKS["polartype"], np.random.default_rng(seed)
    out = OutputFolder(folder, "run.json")
    ids, langs = np.array(list("abcde"), dtype=object), np.full(5, "eng", dtype=object)
    gold = np.where(np.eye(5), np.nan, 1)
    tables = {split: Probabilities(task.labels, ids, langs, random.random((5, 5)), gold) for split in splits}
    write_probabilities(out.draft / "probabilities", tables)
    (out.draft / "model.safetensors").write_bytes(random.bytes(2000))
    weights = content_hash(out.draft, [out.draft / "model.safetensors"])
    run = Run(
        "tfidf",
        task,
        "raw",
        ["eng"],
        {},
        None,
        {"rows": {"train": 9}, "credit": "CC BY 4.0.", "license": licence},
        weights,
        {},
    )
    write_json(out.draft / "metrics.json", {})
    write_run_card(out.draft, run, {})
    out.seal(run.to_json())
    out.publish()
    shutil.rmtree(out.work)
    return folder


def flags(*extra, repo="alice/run"):
    parser = argparse.ArgumentParser()
    add_flags(parser, OutputOptions)
    return config_from(parser.parse_args(["--push_to_hub", "--hub_model_id", repo, *extra]), OutputOptions)


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def assert_hub_has(run, ref="alice/run"):
    assert (model_source(ref).folder / "model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()
    assert probabilities_hash(probabilities_source(ref)[1]) == probabilities_hash(run / "probabilities")
