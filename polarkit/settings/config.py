"""The settings of each command, as frozen dataclasses. A field is a flag and a Python keyword of the same name.

Each class is one group of flags in --help, under its `title`. A command's configuration inherits the groups that it
has, so it can be passed wherever one of them is wanted. A default of None often means "choose for me": the choice is
made in `training/recipe.py`.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from polarkit.registry import ENSEMBLE_METHODS
from polarkit.settings import values
from polarkit.settings.fields import setting, switch
from polarkit.settings.values import (
    COUNT,
    POSITIVE,
    SHARE,
    OneOf,
    Source,
    names,
    number,
    one_of,
    reference,
    source,
    text,
)
from polarkit.tasks import TASKS

PREPARATIONS = ("raw", "clean", "context")
LABEL_FORMATS = ("classes", "lists", "votes")
LOSSES = ("balanced", "bce", "focal", "weighted")
PRECISIONS = ("bf16", "fp16", "fp32")
TASK = OneOf(lambda: TASKS)
AUTO = "auto"
# The small multilingual backbone that --model auto falls back on, and that students are made from.
MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
FOR_SHARES, FOR_TRAINING = "shares", "training"
METHOD = OneOf(lambda: [AUTO, *(name for name, method in ENSEMBLE_METHODS.items() if method.can_be_asked_for)])


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a file. None leaves the choice of a column to the usual names."""

    title: ClassVar[str] = "reading files"

    text_column: str | None = setting(text, "if it has no usual name, such as text; may be a path, as in data.text")
    id_column: str | None = setting(text, "default: id. With none, or without that column, ids are hashes of the texts")
    language_column: str | None = setting(text, "default: lang or language; none ignores it")
    language: str | None = setting(text, "of the rows that name none, as in eng, en or English")
    languages: tuple[str, ...] | None = setting(names, "read only these, as in eng,spa or en,es")
    encoding: str | None = setting(text, "for a legacy code page, such as cp1252; UTF-8 and UTF-16 need no flag")
    input_format: str | None = setting(one_of("csv", "jsonl", "lines"), "for standard input, or a misleading extension")
    column_names: tuple[str, ...] | None = setting(names, "for a file with no header row, as in text,label")
    literal_quotes: bool = switch("quotes are part of the text, as in many TSV files")
    label_format: str | None = setting(one_of(*LABEL_FORMATS), "what the label cells hold, where that is ambiguous")
    label_separator: str | None = setting(values.separator, "between the labels in a cell, such as _", metavar="S")
    unknown_values: tuple[str, ...] | None = setting(names, "label cells that mean unknown, as in NULL,-1")
    annotator_column: str | None = setting(text, "for a row for each annotator; `file` if each has a file")
    votes_out_of: str | None = setting(values.count_or_name, "the label cells count votes", metavar="N|COLUMN")
    blank_is_zero: bool = switch("a blank label cell means 0 or an empty list, not unknown")
    sheet: str | None = setting(text, "the worksheet, where a workbook has several that fit")
    dataset_config_name: str | None = setting(text, "the configuration or subfolder, where a data set has several")
    # Only labelled data has groups, so `DataOptions` declares the flag.
    group_column: str | None = None


@dataclass(frozen=True, kw_only=True)
class DataOptions(ReadOptions):
    """Which labelled rows a run uses, and how they are split."""

    title: ClassVar[str] = "data"

    task: str | None = setting(TASK, "a shared task; for your own labels use --labels instead")
    data: Source | None = setting(source("data"), "a file, a folder of splits or a Hub dataset; POLAR is downloaded")
    labels: tuple[str, ...] | None = setting(names, "columns of 0/1 or soft labels, or one column of names or votes")
    group_column: str | None = setting(text, "rows that share a value, such as a thread, stay on one side of a split")
    test_share: float = setting(number(float, 0, 0.5), "of train, held out as test if there is none", default=0.0)
    max_train_samples: int | None = setting(COUNT, "from all languages; the same rows for every model and seed")
    max_eval_samples: int | None = setting(COUNT, "likewise, for each of validation and test")
    extra_train: Source | None = setting(source("extra_train"), "more rows, such as translations, for training only")


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """Which models a run trains."""

    title: ClassVar[str] = "model"

    model: str = setting(
        reference,
        "a Hub id or folder; auto, which chooses and combines models; or a kind: probe, tfidf, svm, forest or lstm",
        default="FacebookAI/xlm-roberta-large",
    )
    backbone: str | None = setting(
        values.reference_list,
        "for --model auto or probe: pretrained models or trained runs, with commas between them",
        metavar="ID|DIR",
    )
    time_limit: float | None = setting(POSITIVE, "for --model auto (default: 10)", metavar="MINUTES", incidental=True)
    dry_run: bool = switch("check the data and stop", incidental=True)
    text_preparation: str = setting(one_of(*PREPARATIONS), "clean drops links and emoji", default="raw")
    max_length: int | None = setting(number(int, 8), "tokens read from each text (default: 256)")
    layers: int | None = setting(COUNT, "keep only the backbone's first layers, for a faster model", metavar="N")
    word_vectors: str | None = setting(reference, "for --model lstm, in word2vec's text format", metavar="FILE")
    lora: bool = switch("train a small adapter; the run holds it and the merged model")
    lora_rank: int = setting(COUNT, default=16)
    folds: int | None = setting(number(int, 2), "K models, which also score the training rows", metavar="K")
    refit: bool = switch("also train on validation, anew or in folds", switches={"refit": True, "train_on_dev": True})
    teacher: str | None = setting(reference, "learn its probabilities and thresholds", metavar="RUN|ENSEMBLE")
    teacher_weight: float = setting(SHARE, "its share in the targets; gold has the rest", default=0.7)
    unlabelled: Source | None = setting(source("unlabelled"), "more texts for the teacher to label", metavar="FILE")
    max_unlabelled_samples: int | None = setting(COUNT, "of those, a random sample without repeats (default: all)")


@dataclass(frozen=True, kw_only=True)
class RecipeOptions:
    """The hyperparameters, as the user gave them."""

    title: ClassVar[str] = "recipe (what is left out follows from the model and the data)"

    num_train_epochs: float | None = setting(POSITIVE, "usually 4, and 5 for polar")
    max_steps: int | None = setting(COUNT, "instead of epochs")
    learning_rate: float | None = setting(POSITIVE, "the top layer's peak; lower it if training collapses")
    layer_decay: float | None = setting(SHARE, "a layer's learning rate over the next one's; 1 is flat")
    head_lr_multiplier: float | None = setting(POSITIVE, "the classifier's learning rate over the top layer's")
    tokens_per_step: int | None = setting(COUNT, "over all processes; usually 4096")
    per_device_train_batch_size: int | None = setting(COUNT, "rows a step instead, also over all processes")
    loss: str | None = setting(one_of(*LOSSES), "weighted is YEZE's; default: balanced, or bce on soft labels")
    focal_gamma: float = setting(number(float, 0), default=2.0)
    parent_weight: float = setting(POSITIVE, "of `polarization` in --task polar", default=3.0)
    mlm_weight: float | None = setting(number(float, 0), "of a masked-language loss; 0.1 on large data")
    targets: str | None = setting(one_of("soft", "hard"), "default: soft, where the data has annotators' votes")
    trust_all_labels: bool = switch("also train on POLAR's faulty Italian labels, as YEZE did")
    warmup_ratio: float = setting(SHARE, default=0.1)
    weight_decay: float = setting(number(float, 0), "above 0, steps are slower", default=0.0)
    max_grad_norm: float = setting(POSITIVE, default=1.0)
    patience: int | None = setting(COUNT, "stop after this many epochs with no better validation score or loss")
    seed: int = setting(number(int, 0, 2**31), "never changes the splits or the folds", default=42)


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions:
    """How a training is carried out. None of these is compared when it is resumed."""

    title: ClassVar[str] = "hardware and logging"

    precision: str | None = setting(
        one_of(*PRECISIONS, "int8"),
        "default: what suits; int8 is for a probe's frozen backbone on a CPU",
        switches={name: name for name in (*PRECISIONS, "int8")},
        incidental=True,
    )
    max_tokens_per_batch: int | None = setting(COUNT, "in one pass; fewer save memory, same result", incidental=True)
    gradient_checkpointing: bool = switch("less memory for a third more time", incidental=True)
    torch_compile: bool | None = switch(
        "only for the BERT and RoBERTa families on a GPU; default: if the run is long enough",
        default=None,
        switches={"torch_compile": True, "no-torch_compile": False},
        incidental=True,
    )
    fast_path: bool = switch(
        "the same steps on the stock padded model", default=True, switches={"no_fast_path": False}, incidental=True
    )
    save_steps: int | None = setting(COUNT, "steps between checkpoints (default: ten minutes' worth)", incidental=True)
    logging_steps: int = setting(COUNT, default=25, incidental=True)
    report_to: tuple[str, ...] | None = setting(
        values.references, "Accelerate's trackers, such as tensorboard or wandb", metavar="TRACKER", incidental=True
    )


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """Where a run or an ensemble is saved and pushed, and the terms on its card."""

    title: ClassVar[str] = "the output folder, cards and the Hugging Face Hub"

    output_dir: Path | None = setting(values.path, "default: runs/TASK-MODEL, or runs/ensemble", incidental=True)
    overwrite_output_dir: bool = switch("replace finished work there, or a different unfinished run", incidental=True)
    data_credit: str | None = setting(text, "a sentence for the cards on who made the labelled data", metavar="TEXT")
    license: str | None = setting(text, "for the cards, such as mit or cc-by-4.0", metavar="NAME")
    push_to_hub: bool = switch("publish when finished; on a finished folder, only publish", incidental=True)
    hub_model_id: str | None = setting(
        text, "the probabilities go to the dataset USER/NAME-probabilities", metavar="USER/NAME", incidental=True
    )
    hub_public: bool = switch("make both repos public; also needed to push to a public repo", incidental=True)
    hub_overwrite: bool = switch("replace other work in the repos; it stays in their history", incidental=True)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(ModelOptions, RecipeOptions, RuntimeOptions, OutputOptions, DataOptions):
    """All the settings of train.py."""


@dataclass(frozen=True, kw_only=True)
class CombiningOptions:
    """What decides an ensemble's fit."""

    title: ClassVar[str] = "combining and deciding"

    members: tuple[str, ...] = setting(
        values.references, "a run, ensemble or probability dataset: a folder or USER/NAME", default=(), metavar="MEMBER"
    )
    fit_on: Source | None = setting(
        source("fit_on"), "labelled rows of a new domain, in the place of those that the members stored", metavar="FILE"
    )
    task: str | None = setting(TASK, "default: the task that the members' labels add up to")
    method: str = setting(METHOD, "auto keeps adaptive unless another clearly wins", default=AUTO)
    weights: tuple[float, ...] | None = setting(
        values.weights, "one a member; without it, weighted searches for them", metavar="0.7,0.3"
    )
    thresholds: str = setting(
        one_of("calibrated", "global", "per-label"),
        "calibrated (the default) sets one for each language and label; "
        "the others keep raw probabilities, with a threshold of 0.5 or one tuned value a label",
        default="calibrated",
    )
    min_precision: float | None = setting(
        number(float, 0, 1, above=True), "raise thresholds until this share of flagged rows is right"
    )
    min_recall: float | None = setting(
        number(float, 0, 1, above=True), "lower thresholds until this share of positives is found"
    )
    trust_all_labels: bool = switch("also fit on POLAR's faulty Italian labels, as YEZE did")


@dataclass(frozen=True, kw_only=True)
class ErrorPageOptions(ReadOptions):
    """Where to find the texts for an ensemble's page of errors, since members hold none."""

    title: ClassVar[str] = "the local page of errors"

    data: Source | None = setting(source("data"), "the members' data, for errors.html and label_errors.csv")


@dataclass(frozen=True, kw_only=True)
class EnsembleConfig(CombiningOptions, OutputOptions, ErrorPageOptions):
    """All the settings of ensemble.py."""


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    """All the settings of export.py."""

    title: ClassVar[str] = "the export"

    run: str | None = setting(reference, "a transformer or a probe: a folder or USER/NAME", metavar="RUN")
    output: Path | None = setting(values.path, "a new or empty folder", metavar="DIR")
    int8: bool = switch("a quarter of the size and faster on a CPU, for slightly different scores")


@dataclass(frozen=True, kw_only=True)
class StudyOptions:
    """The scored posts that a study is about, and how they are divided."""

    title: ClassVar[str] = "the posts"

    scored: Source | None = setting(source("scored"), "a table that predict.py wrote", metavar="SCORED")
    by: tuple[str, ...] = setting(
        values.names_or_none,
        "columns to group by; a date takes :day, :week, :month or :year",
        default=(),
        metavar="source,date:month",
    )
    labels: tuple[str, ...] | None = setting(names, "default: all of the model's", metavar="A,B")
    output: Path | None = setting(values.path, ".csv, .xlsx, .tsv, .jsonl or .parquet")


@dataclass(frozen=True, kw_only=True)
class SampleConfig(StudyOptions, ReadOptions):
    """All the settings of sample.py."""

    title: ClassVar[str] = "the sample"

    rows: int = setting(COUNT, "how many posts (default: 300)", default=300)
    for_: str = setting(
        one_of(FOR_SHARES, FOR_TRAINING),
        "shares (the default) draws at random; training picks uncertain and varied posts",
        default=FOR_SHARES,
    )
    seed: int = setting(number(int, 0), "another seed draws another round", default=0)


@dataclass(frozen=True, kw_only=True)
class SharesConfig(StudyOptions, ReadOptions):
    """All the settings of shares.py."""

    title: ClassVar[str] = "the answers"

    labelled: tuple[Source, ...] = setting(
        values.sources, "the filled-in sample; name one for each round", default=(), metavar="SAMPLE"
    )
