"""Train a classifier, and write a run: a stock model, its probabilities on held-out rows, its scores and its card.

    python train.py --data posts.csv --labels toxic --model auto
    accelerate launch train.py --task polartype
    accelerate launch train.py --data posts.csv --labels toxic,spam

If a run is interrupted, the same command continues it.
In Python, `from polarkit.train import train` takes the same settings as keywords.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from polarkit import __version__, distributed
from polarkit.commands import command, deferred_signals
from polarkit.deadline import require_time
from polarkit.errors import UserError, os_errors_as_user_errors
from polarkit.settings.config import AUTO, TrainConfig
from polarkit.settings.fields import from_keywords, takes_keywords_of
from polarkit.settings.flags import add_flags, given_settings, new_parser
from polarkit.settings.recorded import left_at_default, require_same

# The rest is imported where it is used, so that --help, a mistake in the flags and TF-IDF never wait for torch.
if TYPE_CHECKING:
    from accelerate import Accelerator

    from polarkit.training.folds import FoldResult, FoldSpec
    from polarkit.training.plan import TrainingPlan
    from polarkit.training.workspace import Workspace

OUT_OF_MEMORY = (
    "Lower --max_tokens_per_batch (try 1024), which leaves the result the same, or add --gradient_checkpointing."
)


def train_network(
    plan: TrainingPlan, fold: FoldSpec, epochs: float, workspace: Workspace, accelerator: Accelerator
) -> FoldResult:
    """The training loop, for one fold. It is reached by train > make_run > finish_run > train_models."""
    import torch

    from polarkit.models.fast.cuda_graphs import replaying
    from polarkit.models.neural.devices import memory_advice, to_device
    from polarkit.training.checkpoint import Checkpoint
    from polarkit.training.folds import FoldResult
    from polarkit.training.monitor import Monitor
    from polarkit.training.optimizer import clip_gradients, make_optimizer, set_rates
    from polarkit.training.recipe import rate_factor
    from polarkit.training.trainer import NetworkTrainer

    with memory_advice("The model itself does not fit. Choose a smaller --model, or add --lora."):
        trainer = NetworkTrainer(plan, fold, accelerator, epochs)
        network, optimizer = accelerator.prepare(trainer.network, make_optimizer(trainer.model, trainer.recipe))
        checkpoint = Checkpoint(trainer.model, optimizer, workspace.checkpoint(fold))
    recipe, batch_source, history = trainer.recipe, trainer.batch_source, checkpoint.history
    step, total = checkpoint.step, len(batch_source.schedule.steps)

    def take_step(batches: list[dict[str, Any]]) -> torch.Tensor:
        losses = []
        for batch in batches:
            # Processes average their gradients in the last pass only.
            with contextlib.nullcontext() if batch is batches[-1] else accelerator.no_sync(network):
                loss = trainer.loss(network(batch["inputs"]), batch)
                accelerator.backward(loss)
            losses.append(loss.detach())
        clip_gradients(accelerator, network, optimizer, recipe.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad(set_to_none=not trainer.keeps_gradients)
        return torch.stack(losses).sum()

    # Where every batch has the same shape, a GPU replays `take_step` as a CUDA graph.
    stepping = (
        replaying(take_step, trainer.model.base_model, optimizer)
        if batch_source.static_shapes
        else contextlib.nullcontext(take_step)
    )
    signals = deferred_signals(second_interrupt_stops=accelerator.num_processes == 1)
    network.train()
    with memory_advice(OUT_OF_MEMORY):
        with stepping as run_step, signals as stop, Monitor(trainer, checkpoint) as monitor:
            # An epoch is stale if neither the validation score nor the validation loss improved.
            while step < total and history.stale_epochs < recipe.patience:
                require_time()
                trainer.seed_step(step)
                set_rates(optimizer, rate_factor(step, total, recipe.warmup_ratio))
                loss = run_step(to_device(batch_source.batches(step), accelerator.device))
                step += 1

                if fold.validates and step in batch_source.schedule.epoch_ends:
                    monitor.validated(step, trainer.validate())
                    if step < total:
                        checkpoint.keep_if_best()
                    network.train()

                due = monitor.record(step, loss, stop.signal)
                if due.checkpoint:
                    if not checkpoint.is_finite():
                        raise monitor.diverged(step, "its weights are")
                    distributed.on_main(checkpoint.save, step)
                monitor.show(step, due)
                if due.signal:
                    raise SystemExit(128 + due.signal)
        checkpoint.go_back_to_best()
        # The graphs and the optimizer make room for scoring.
        del run_step
        optimizer.state.clear()
        prob = trainer.finish(workspace.model_folder(fold))
    record = {"step": step, **asdict(history), "best_epoch": history.best_epoch}
    return FoldResult(prob, record, trainer.shift, trainer.tilt())


def finish_folds(
    plan: TrainingPlan, workspace: Workspace, train_fold: Callable[[FoldSpec, list[FoldResult]], FoldResult]
) -> list[FoldResult]:
    """Train each of the run's models that an earlier attempt did not finish."""
    results: list[FoldResult] = []
    for fold in plan.folds:
        if fold.is_refit:
            # The refit has no held-out rows to find its own shift on.
            fold = replace(fold, shift=results[0].shift)
        # The main process reads the disk, and `on_main` hands its answer to the others.
        result = distributed.on_main(workspace.result, fold)
        if result is None:
            result = train_fold(fold, results)
            distributed.on_main(workspace.finish, fold, result)
        results.append(result)
    return results


def train_models(plan: TrainingPlan, workspace: Workspace) -> tuple[list[FoldResult], str | None]:
    """Each fold's result, and the precision that was used."""
    from polarkit.models.kind import EstimatorKind
    from polarkit.training.estimators import fit_estimator

    kind, config = plan.kind, plan.config
    if isinstance(kind, EstimatorKind):
        featurize = kind.featurizer(plan.task, config.text_preparation, config, plan.backbones, workspace.progress)

        def fit_fold(fold: FoldSpec, _: object) -> FoldResult:
            return fit_estimator(plan, kind, featurize, fold, workspace.model_folder(fold))

        return finish_folds(plan, workspace, fit_fold), config.precision

    from polarkit.training.accelerator import accelerator_for, precision_of

    def train_fold(fold: FoldSpec, earlier: list[FoldResult]) -> FoldResult:
        assert plan.recipe
        epochs = plan.recipe.num_train_epochs
        if fold.is_refit:
            # The refit has no validation rows to stop by, so it trains for as long as served the first model best.
            epochs = min(epochs, earlier[0].history["best_epoch"])
        result = train_network(plan, fold, epochs, workspace, accelerator)
        gc.collect()
        accelerator.free_memory()
        return result

    with accelerator_for(plan, workspace.path / "logs") as accelerator:
        return finish_folds(plan, workspace, train_fold), precision_of(accelerator)


def finish_run(plan: TrainingPlan, workspace: Workspace) -> None:
    """Train what is still missing, and move the run into place."""
    from polarkit.training.outputs import write_records

    with workspace.claimed(plan.settings(), plan.given.overwrite_output_dir, left_at_default(plan.given)):
        # A sealed draft is a whole run that an interruption kept from being moved into place.
        trained = None if distributed.on_main(lambda: workspace.sealed) else train_models(plan, workspace)
        # The other processes leave here, since a collective would time out during a long upload.
        if distributed.is_main():
            if trained:
                write_records(plan, *trained, workspace)
            workspace.publish()


def check_int8(model: str) -> None:
    from polarkit.models.kind import kind_of
    from polarkit.models.portable.sessions import require_packages

    if model != AUTO and kind_of(model).trains_in_steps:
        raise UserError(f"--int8 is for a frozen backbone, so {model} can't be trained with it. Leave it out.")
    if model == AUTO or kind_of(model).is_pretrained:
        require_packages("--int8")


def check_settings(config: TrainConfig) -> None:
    if config.precision == "int8":
        check_int8(config.model)
    if config.time_limit and config.model != AUTO:
        raise UserError(f"--time_limit is for --model {AUTO}. To shorten one model's training, give --max_steps.")
    if config.unlabelled and not config.teacher:
        raise UserError("--unlabelled needs a --teacher to label it.")
    if config.max_unlabelled_samples and not config.unlabelled:
        raise UserError("--max_unlabelled_samples limits --unlabelled, which is not given.")
    if config.tokens_per_step and config.per_device_train_batch_size:
        raise UserError("Give --tokens_per_step or --per_device_train_batch_size, not both.")
    if config.teacher and config.folds:
        raise UserError(
            "--teacher can't go with --folds: the teacher has seen the held-out rows, so they would not be out of fold."
        )


def require_same_run(config: TrainConfig, plan: TrainingPlan, workspace: Workspace) -> None:
    """A finished run is pushed only by the command that made it."""
    from polarkit.storage.records import read_record

    record, unstated = read_record(workspace.record), left_at_default(config)
    now = {**plan.flags(), "data": plan.fingerprint}
    if record["versions"].get("polarkit") != __version__:
        # Another release may split the same files otherwise, or derive other defaults from them.
        derived = {name for name in unstated if getattr(config, name) is None and now.get(name) is not None}
        now = {name: value for name, value in now.items() if name not in (*derived, "data")}
    before = {**record["flags"], "data": record["data"]["fingerprint"]}
    require_same(before, now, unstated, f"{workspace.path} holds a finished run")


def checked_plan(config: TrainConfig) -> TrainingPlan:
    from polarkit.data.corpus import load_corpus
    from polarkit.training.plan import TrainingPlan

    plan = TrainingPlan(config, load_corpus(config))
    distributed.log_main(plan.data_check())
    plan.check_backbones()
    return plan


@distributed.noting_failure()
def make_run(config: TrainConfig, output_dir: Path) -> None:
    from polarkit.reports.terminal import score_table
    from polarkit.storage.files import read_json
    from polarkit.training.workspace import Workspace
    from polarkit.upload import check_push, push

    if distributed.process_count() > 1:
        distributed.init_distributed()
    if config.dry_run:
        plan = checked_plan(config)
        if plan.teacher:
            # The last fold trains on the most rows.
            plan.teacher.check(plan.folds[-1].train)
        return

    workspace = Workspace(output_dir)
    only_push = config.push_to_hub and workspace.record.exists() and not config.overwrite_output_dir
    distributed.on_main(workspace.check_free, config.overwrite_output_dir or only_push)
    plan = checked_plan(config)
    if only_push:
        require_same_run(config, plan, workspace)
    distributed.on_main(check_push, config, workspace.path, plan.corpus, plan.base_model)
    if not only_push:
        finish_run(plan, workspace)
    if distributed.is_main():
        print(score_table(read_json(workspace.path / "metrics.json")))
        print(f"Saved {workspace.path}. See report.html, and errors.html for its errors and for doubtful labels.")
        push(config, workspace.path)


@takes_keywords_of(TrainConfig)
def train(data: Any = None, **settings: Any) -> Path:
    """Train a classifier, and return the run's folder.

    The keywords are the names of train.py's flags. `data` is a path, a Hub dataset's id, a DataFrame, a Dataset, or a
    dictionary with a table for each split. A mistake in the keywords or the data raises `UserError`.
    """
    from polarkit.models.kind import kind_of

    started = monotonic()
    config = from_keywords(TrainConfig, {"data": data, **settings})
    check_settings(config)
    output_dir = config.output_dir or Path("runs", f"{config.task or 'custom'}-{Path(config.model).name}")
    if config.model == AUTO:
        from polarkit.auto.run import make_auto

        with os_errors_as_user_errors():
            make_auto(config, output_dir, finish_run, started)
        return output_dir
    kind = kind_of(config.model)
    kind.check(config)
    # Only the loop can share its work among a launcher's processes.
    if kind.trains_in_steps or distributed.is_main():
        with os_errors_as_user_errors(), contextlib.nullcontext() if kind.trains_in_steps else distributed.alone():
            make_run(config, output_dir)
    return output_dir


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    add_flags(parser, TrainConfig)
    return parser.parse_args(argv)


@command
def main(argv: Sequence[str] | None = None) -> None:
    settings = given_settings(parse_args(argv), TrainConfig)
    from polarkit.models.kind import kind_of

    distributed.use_all_cores(shared=kind_of(settings["model"]).trains_in_steps)
    train(**settings)


if __name__ == "__main__":
    main()
