import numpy as np
import pytest
from random_splits import EVERY_KIND, random_split
from sklearn.metrics import f1_score

from polarkit.evaluation.metrics import score_split

evaluate = pytest.importorskip("evaluate")
from polarkit import official_score  # noqa: E402
from polarkit.official_score import OfficialScore  # noqa: E402


def test_batches_of_a_joint_task_get_the_scores_of_metrics_json():
    split = random_split(EVERY_KIND["polar"])
    metric = OfficialScore("polar")
    for rows in (slice(50), slice(50, None)):
        metric.add_batch(predictions=split.prob[rows], references=split.gold[rows])
    result = metric.compute(languages=split.langs)
    expected = score_split(EVERY_KIND["polar"], split)
    assert {part: result[part] for part in expected} == expected
    assert result["score"] == pytest.approx(np.mean([part["score"] for part in expected.values()]))


def test_evaluate_loads_it_from_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluate.config, "HF_EVALUATE_OFFLINE", True)
    metric = evaluate.load(official_score.__file__, "polardetect", cache_dir=str(tmp_path))
    result = metric.compute(predictions=[0.9, 0.2, 0.6, 0.7], references=[1, 0, 0, 1])
    assert result["score"] == pytest.approx(f1_score([1, 0, 0, 1], [1, 0, 1, 1], average="macro"))


def test_class_indices_and_votes():
    task = EVERY_KIND["implicitness"]
    split = random_split(task, langs=["und"])
    result = OfficialScore(task).compute(predictions=split.prob, references=split.gold.argmax(axis=1), votes=split.soft)
    assert result == score_split(task, split)["implicitness"]
    assert result["soft"]["metric"] == "ICM-Soft"


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"predictions": [2.5, -1.0]}, "not a logit"),
        ({"predictions": [[0.1, 0.9], [0.8, 0.2]]}, "for: polarization"),
        ({"predictions": [np.nan, 0.1]}, "NaN"),
        ({"predictions": [1, 0], "languages": ["eng"]}, "each of the 2 rows"),
    ],
)
def test_wrong_inputs_are_refused(inputs, message):
    with pytest.raises(ValueError, match=message):
        OfficialScore("polardetect").compute(references=[1, 0], **inputs)
