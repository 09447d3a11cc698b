"""POLAR (SemEval-2026 Task 9): whether a post is polarized, against whom and in what way, in 22 languages."""

import csv
import io
import os
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np

from polarkit.data.posts import UNKNOWN_LANGUAGE, Posts, language_rows
from polarkit.data.probabilities import Probabilities
from polarkit.errors import UserError
from polarkit.evaluation.metrics import decisions_of
from polarkit.evaluation.submissions import PLAIN_NAME
from polarkit.registry import SHARED_TASKS
from polarkit.tasks import SharedTask, Task

REPOSITORY = "https://github.com/Polar-SemEval/data-public"
COMMIT = "43789fdb3464199e7480752f2ce521c697ce722f"
CREDIT = (
    f"POLAR (SemEval-2026 Task 9, {REPOSITORY}), by its organisers and their annotators, with Polish texts from "
    "BAN-PL. Its README says CC BY and its licence file says CC BY-NC-SA 4.0. The stricter is followed here: "
    "non-commercial use, with credit, shared alike."
)
LANGUAGES = (
    *("amh", "arb", "ben", "deu", "eng", "fas", "hau", "hin", "ita", "khm", "mya"),
    *("nep", "ori", "pan", "pol", "rus", "spa", "swa", "tel", "tur", "urd", "zho"),
)
WITHOUT_MANIFESTATIONS = ("ita", "mya", "pol", "rus")
# A post's id begins with its language.
POST_ID = re.compile(f"({'|'.join(LANGUAGES)})_[0-9a-f]{{32}}")

DETECT = Task("polardetect", ("polarization",), "binary", "two_class_f1", shared_task="polar", number=1)
TYPE = Task(
    "polartype",
    ("political", "racial/ethnic", "religious", "gender/sexual", "other"),
    "independent",
    shared_task="polar",
    number=2,
    # These are 0 in every Italian row of train and dev, yet common in test.
    unreliable_cells=(("ita", "political"), ("ita", "other")),
)
MANIFEST = Task(
    "polarmanifest",
    ("stereotype", "vilification", "dehumanization", "extreme_language", "lack_of_empathy", "invalidation"),
    "independent",
    shared_task="polar",
    number=3,
)
JOINT = Task(
    "polar",
    DETECT.labels + TYPE.labels + MANIFEST.labels,
    "independent",
    shared_task="polar",
    parent="polarization",
    joined=(DETECT, TYPE, MANIFEST),
    unreliable_cells=TYPE.unreliable_cells,
)


@SHARED_TASKS.register
class Polar(SharedTask):
    """Three subtasks on the same posts, each scored by its mean Macro-F1 over the languages."""

    name = "polar"
    title = "POLAR"
    tasks = (DETECT, TYPE, MANIFEST, JOINT)

    languages = LANGUAGES
    joint_task = JOINT
    has_subtask_folders = True
    hard_labels_only = True
    license = "CC BY-NC-SA 4.0"
    terms_reminder = "If it is POLAR's, credit its organisers and annotators and follow CC BY-NC-SA 4.0."

    published_scores = Path(__file__).with_name("polar_published.csv")
    reference_system = "YEZE"
    published_sources = (
        "the organisers' leaderboards (github.com/Polar-SemEval/Leaderboards) and the YEZE paper (arXiv:2605.06231)"
    )
    has_submissions = True

    def download(self) -> Path:
        """Fetched once, into the cache of the `datasets` library. POLARKIT_POLAR_URL names a mirror of the archive."""
        from datasets import DownloadConfig, DownloadManager

        url = os.environ.get("POLARKIT_POLAR_URL", f"{REPOSITORY}/archive/{COMMIT}.zip")
        remedy = (
            f"Download it elsewhere ({REPOSITORY}, commit {COMMIT[:7]}), and pass the folder that holds train/, dev/ "
            "and test/ as --data DIR."
        )
        # A commit's archive never changes, so a cached copy needs no request and works offline.
        manager = DownloadManager(download_config=DownloadConfig(use_etag=False), record_checksums=False)
        try:
            archive = Path(manager.download(url))
            folder = Path(manager.extract(str(archive)))
        except zipfile.BadZipFile:
            folder = archive
        except Exception as error:  # The HTTP clients beneath share no base class for their faults.
            reason = str(error) or type(error).__name__
            raise UserError(f"Could not download the POLAR data from {url} ({reason}). {remedy}") from None
        found = next(folder.glob("*/train"), None) if folder.is_dir() else None
        if found is None:
            # A proxy's login page must not stay in the cache as if it were the data.
            if url.startswith("http"):
                archive.unlink()
                shutil.rmtree(folder, ignore_errors=True)
            raise UserError(f"{url} did not give the POLAR archive. {remedy}")
        return found.parent

    def is_annotated(self, subtask: Task, language: str) -> bool:
        return subtask != MANIFEST or language not in WITHOUT_MANIFESTATIONS

    def language_of_id(self, post_id: str) -> str | None:
        found = POST_ID.fullmatch(post_id)
        return found[1] if found else None

    def credit(self, task: Task, train: Posts) -> str | None:
        # The ids show where rows come from, whichever task they are used for. But `tel_` could begin anyone's ids.
        rows = zip(train.ids[:1000], train.langs, strict=False)
        marks = {(prefix, lang) for post_id, lang in rows if (prefix := self.language_of_id(post_id))}
        has_our_labels = set(task.labels) <= set(JOINT.labels)
        if marks and (has_our_labels or len(dict(marks)) > 1 or any(prefix == lang for prefix, lang in marks)):
            return CREDIT
        if task.rules is self:
            return "Data in POLAR's layout. Any of it that comes from POLAR is under CC BY-NC-SA 4.0."
        return None

    def submission_files(self, subtask: Task, split: Probabilities, team: str, soft: bool) -> dict[str, str]:
        decisions = decisions_of(subtask, split).astype(int)
        files = {}
        for lang, rows in language_rows(split.langs).items():
            if lang == UNKNOWN_LANGUAGE or not PLAIN_NAME.fullmatch(lang):
                raise UserError(
                    f"A POLAR submission has a file for each language, and id {split.ids[rows[0]]!r} has none. "
                    "Pass --language_column or --language, or give a split's folder of files such as eng.csv."
                )
            if not self.is_annotated(subtask, lang) and np.isnan(split.gold[rows]).all():
                continue
            text = io.StringIO()
            cells = zip(split.ids[rows], *decisions[rows].T.tolist(), strict=True)
            csv.writer(text, lineterminator="\n").writerows([("id", *subtask.labels), *cells])
            files[f"{self.subtask_name(subtask)}/pred_{lang}.csv"] = text.getvalue()
        return files

    def is_submitted_file(self, name: str) -> bool:
        return bool(re.search(r"(^|/)pred_[^/]+\.csv$", name))
