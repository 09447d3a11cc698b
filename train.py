"""Train a classifier, and write a run: a stock model, its probabilities on held-out rows, its scores and its card.

    accelerate launch train.py --task polartype
    accelerate launch train.py --data posts.csv --labels toxic,spam

If a run is interrupted, the same command continues it.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from polarkit import __version__, processes
from polarkit.arguments import COUNT, POSITIVE, SHARE, number
from polarkit.data.flags import add_corpus_flags
from polarkit.data.preparation import PREPARATIONS
from polarkit.errors import UserError, without_traceback
from polarkit.folders import read_json
from polarkit.models.kinds import NETWORKS, kind_of
from polarkit.publishing import add_hub_flags, check_push, push

# The rest is imported where it is used, so that --help, a mistake in the flags and TF-IDF never wait for torch.
if TYPE_CHECKING:
    from accelerate import Accelerator

    from polarkit.training.jobs import Job, Result
    from polarkit.training.study import Study
    from polarkit.training.workspace import Workspace

LOSSES = ("balanced", "bce", "focal", "weighted")
PROBE_BACKBONE = "sentence-transformers/LaBSE"
OUT_OF_MEMORY = (
    "Lower --max_tokens_per_batch (try 1024), which leaves the result the same, or add --gradient_checkpointing."
)


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_corpus_flags(parser)

    # fmt: off
    flag = parser.add_argument_group("model and run").add_argument
    flag("--model", default="FacebookAI/xlm-roberta-large", help="a Hub id, folder, probe, tfidf, svm, forest or lstm")
    flag("--backbone", metavar="ID|DIR", help=f"for --model probe, which leaves it frozen (default: {PROBE_BACKBONE})")
    flag("--output_dir", type=Path, help="default: runs/TASK-MODEL")
    flag("--overwrite_output_dir", action="store_true", help="replace a finished run, or a different unfinished one")
    flag("--dry_run", action="store_true", help="check the data and stop")
    flag("--text_preparation", choices=PREPARATIONS, default="raw", help="clean drops links and emoji")
    flag("--max_length", type=number(int, 8), help="tokens read from each text (default: 256)")
    flag("--word_vectors", metavar="FILE", help="for --model lstm, in word2vec's text format")
    flag("--lora", action="store_true", help="train a small adapter; the run holds it and the merged model")
    flag("--lora_rank", type=COUNT, default=16, metavar="N")
    flag("--folds", type=number(int, 2), metavar="K", help="K models, which also score the training rows")
    flag("--refit", "--train_on_dev", action="store_true", help="also train on validation, anew or in the folds")
    flag("--teacher", metavar="RUN|ENSEMBLE", help="learn its probabilities and thresholds")
    flag("--teacher_weight", type=SHARE, default=0.7, metavar="X", help="its share in the targets; gold has the rest")
    flag("--unlabelled", metavar="FILE", help="more texts for the teacher to label")

    flag = parser.add_argument_group("recipe (what is left out follows from the model and the data)").add_argument
    flag("--num_train_epochs", type=POSITIVE, metavar="N", help="usually 4, and 5 for polar")
    flag("--max_steps", type=COUNT, metavar="N", help="instead of epochs")
    flag("--learning_rate", type=POSITIVE, metavar="X", help="the top layer's peak; lower it if training collapses")
    flag("--layer_decay", type=SHARE, metavar="X", help="a layer's rate over the next one's; 1 is flat")
    flag("--head_lr_multiplier", type=POSITIVE, metavar="X")
    flag("--tokens_per_step", type=COUNT, metavar="N", help="over all processes; usually 4096")
    flag("--per_device_train_batch_size", type=COUNT, metavar="N", help="rows a step instead, also over all processes")
    flag("--loss", choices=LOSSES, help="weighted is YEZE's; default: balanced, or bce on votes")
    flag("--focal_gamma", type=number(float, 0), default=2.0, metavar="X")
    flag("--parent_weight", type=POSITIVE, default=3.0, metavar="X", help="of `polarization` in --task polar")
    flag("--mlm_weight", type=number(float, 0), metavar="X", help="also learn hidden tokens; 0.1 on large data")
    flag("--targets", choices=("soft", "hard"), help="default: soft, where the data has votes")
    flag("--trust_all_labels", action="store_true", help="also train on POLAR's all-zero Italian cells, as YEZE did")
    flag("--warmup_ratio", type=SHARE, default=0.1, metavar="X")
    flag("--weight_decay", type=number(float, 0), default=0.0, metavar="X", help="above 0, steps are slower")
    flag("--max_grad_norm", type=POSITIVE, default=1.0, metavar="X")
    flag("--patience", type=COUNT, metavar="N", help="stop after N epochs with no better validation score or loss")
    flag("--seed", type=number(int, 0, 2**31), default=42, metavar="N", help="never changes the splits or the folds")

    flag = parser.add_argument_group("hardware and logging").add_argument
    for precision in ("bf16", "fp16", "fp32"):
        flag(f"--{precision}", dest="precision", action="store_const", const=precision, help="default: what suits")
    flag("--max_tokens_per_batch", type=COUNT, metavar="N", help="in one pass; fewer save memory, for the same result")
    flag("--gradient_checkpointing", action="store_true", help="less memory for a third more time")
    flag("--torch_compile", action=argparse.BooleanOptionalAction, help="default: on a GPU, if the run is long enough")
    flag("--no_fast_path", dest="fast_path", action="store_false", help="the same steps on the stock padded model")
    flag("--save_steps", type=COUNT, metavar="N", help="steps between checkpoints (default: ten minutes' worth)")
    flag("--logging_steps", type=COUNT, default=25, metavar="N")
    flag("--report_to", nargs="+", metavar="TRACKER", help="Accelerate's trackers, such as tensorboard or wandb")
    # fmt: on
    add_hub_flags(parser)
    return parser.parse_args(argv)


def check_flags(args: argparse.Namespace) -> None:
    faults = {
        "--model lstm needs --word_vectors FILE.": args.model == "lstm" and not args.word_vectors,
        "--backbone is for --model probe. To fine-tune it, give it as --model.": args.backbone
        and args.model != "probe",
        "--unlabelled needs a --teacher to label it.": args.unlabelled and not args.teacher,
        "Give --tokens_per_step or --per_device_train_batch_size, not both.": (
            args.tokens_per_step and args.per_device_train_batch_size
        ),
        "--teacher can't go with --folds: the teacher has seen the held-out rows, so they would not be out of fold.": (
            args.teacher and args.folds
        ),
    }
    for message, faulty in faults.items():
        if faulty:
            raise UserError(message)
    if args.model == "probe":
        args.backbone = args.backbone or PROBE_BACKBONE
    args.lora &= kind_of(args.model) == "transformer"
    args.report_to = None if args.report_to == ["none"] else args.report_to
    args.output_dir = args.output_dir or Path("runs", f"{args.task or 'custom'}-{Path(args.model).name}")


def train_network(study: Study, job: Job, epochs: float, workspace: Workspace, accelerator: Accelerator) -> Result:
    import torch

    from polarkit.models.devices import memory_advice, to_device
    from polarkit.training.graphs import replaying
    from polarkit.training.jobs import Result
    from polarkit.training.learner import Learner
    from polarkit.training.monitor import Monitor
    from polarkit.training.optimizer import clip_gradients, make_optimizer, set_rates
    from polarkit.training.recipe import rate_factor
    from polarkit.training.state import TrainingState

    args = study.args
    with memory_advice("The model itself does not fit. Choose a smaller --model, or add --lora."):
        learner = Learner(study, job, accelerator, epochs)
        network, optimizer = accelerator.prepare(learner.network, make_optimizer(learner.model, args))
        state = TrainingState(learner.model, optimizer, workspace.checkpoint(job))
    feed, history, total = learner.feed, state.history, len(learner.feed.plan.steps)

    def take_step(batches: list[dict[str, Any]]) -> torch.Tensor:
        losses = []
        for batch in batches:
            # Processes average their gradients in the last pass only.
            with contextlib.nullcontext() if batch is batches[-1] else accelerator.no_sync(network):
                loss = learner.loss(network(batch["inputs"]), batch)
                accelerator.backward(loss)
            losses.append(loss.detach())
        clip_gradients(accelerator, network, optimizer, args.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad(set_to_none=not learner.keeps_gradients)
        return torch.stack(losses).sum()

    stepping = replaying(take_step, learner.model, optimizer) if feed.fixed else contextlib.nullcontext(take_step)
    network.train()
    with memory_advice(OUT_OF_MEMORY):
        with stepping as run_step, Monitor(accelerator, state, feed, args, job.name) as monitor:
            while history.step < total and history.stale_epochs < args.patience:
                learner.seed_step(history.step)
                set_rates(optimizer, rate_factor(history.step, total, args.warmup_ratio))
                monitor.stepped(run_step(to_device(feed.batches(history.step), accelerator.device)))
                if job.validates and history.step in feed.plan.epoch_ends:
                    monitor.validated(study.task, learner.validate())
                    if history.step < total:
                        state.keep_if_best()
                    network.train()
                monitor.check()
        state.go_back_to_best()
        # The graphs and the optimizer make room for scoring.
        del run_step
        optimizer.state.clear()
        prob = learner.finish(workspace.model_folder(job))
    return Result(prob, {**asdict(history), "best_epoch": history.best_epoch}, learner.shift)


def train_all(study: Study, workspace: Workspace) -> list[Result]:
    from polarkit.training.classic import train_classic, train_probe

    accelerator = features = None
    if study.kind == "probe":
        from polarkit.training.features import Features

        features = Features(study, workspace.progress)
    elif study.kind in NETWORKS:
        from polarkit.training.learner import start_accelerator

        accelerator = start_accelerator(study)
    results: list[Result] = []
    epochs = study.args.num_train_epochs
    for job in study.jobs:
        if results and not study.args.folds:
            # The refit has no held-out rows to find its own shift on.
            job = replace(job, shift=results[0].shift)
        result = processes.on_main(workspace.result, job)
        if result is None:
            if features is not None:
                result = train_probe(study, job, workspace.model_folder(job), features)
            elif accelerator is None:
                result = train_classic(study, job, workspace.model_folder(job))
            else:
                result = train_network(study, job, epochs, workspace, accelerator)
                gc.collect()
                accelerator.free_memory()
            processes.on_main(workspace.finish, job, result)
        if job.fold is None and result.history:
            # The refit has no validation rows to stop by, so it trains for as long as served the first model best.
            epochs = min(epochs, result.history["best_epoch"])
        results.append(result)
    if accelerator is not None:
        for tracker in accelerator.trackers:
            tracker.finish()
    return results


@without_traceback
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    check_flags(args)
    if kind_of(args.model) not in NETWORKS:
        processes.go_alone()
    processes.use_all_cores()

    from polarkit.outputs import require_same
    from polarkit.records import read_record
    from polarkit.reports.terminal import score_table
    from polarkit.training.records import write_records
    from polarkit.training.study import Study
    from polarkit.training.workspace import Workspace

    if processes.process_count() > 1:
        processes.join()
    workspace = Workspace(args.output_dir)
    only_push = args.push_to_hub and workspace.record.exists() and not args.overwrite_output_dir
    if not args.dry_run:
        processes.on_main(workspace.check_free, args.overwrite_output_dir or only_push)
    study = Study(args)
    if args.dry_run:
        study.check_teacher()
        return

    if only_push:
        record = read_record(workspace.record)
        # Another release may read or split the same files otherwise, so then only the flags can be compared.
        same_release = record["versions"].get("polarkit") == __version__
        before = {**record["flags"], "data": record["data"]["fingerprint"] if same_release else study.fingerprint}
        require_same(before, {**study.flags(), "data": study.fingerprint}, f"{workspace.path} holds a finished run")
    processes.on_main(check_push, args, workspace.path)
    if not only_push:
        with workspace.claimed(study.settings(), args.overwrite_output_dir):
            results = [] if processes.on_main(lambda: workspace.sealed) else train_all(study, workspace)
            # The other processes leave here, since a collective would time out during a long upload.
            if processes.is_main():
                if results:
                    write_records(study, results, workspace)
                workspace.publish()
    if processes.is_main():
        print(score_table(read_json(workspace.path / "metrics.json")))
        print(f"Saved {workspace.path}. Its report.html and errors.html show where the model fails.")
        push(args, workspace.path)


if __name__ == "__main__":
    main()
