"""One network in training: how it is made ready for the loop, validated, and turned back into a stock model."""

import math
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator

from polarkit.data.posts import UNKNOWN_LANGUAGE, Posts, language_rows
from polarkit.data.probabilities import Probabilities
from polarkit.distributed import gather_rows, log_main, on_main, shard_indices
from polarkit.ensembling.rates import Tilt
from polarkit.errors import UserError
from polarkit.models.fast import cpu, cuda_graphs
from polarkit.models.neural.backend import TorchBackend
from polarkit.models.neural.devices import DTYPES
from polarkit.models.neural.families import is_bert, is_packable, layer_weights
from polarkit.models.neural.network import Network, choose_batcher
from polarkit.models.neural.scoring import score_tokens
from polarkit.models.neural.seeding import CPU, seed_device
from polarkit.training import embeddings, head, lora
from polarkit.training.accelerator import precision_of
from polarkit.training.base_rates import fit_shift, rare_sides, shifted
from polarkit.training.folds import FoldSpec, held_out_posts, scored_posts
from polarkit.training.losses import Loss, positive_weights, row_loss_weights
from polarkit.training.memory import base_dtype, pass_budget
from polarkit.training.mlm import MlmMasking
from polarkit.training.plan import TrainingPlan
from polarkit.training.steps import BatchSource, schedule_steps

# Compiling takes some 15 seconds and saves a sixth. A run of this many tokens times weights repays that on an H100.
WORTH_COMPILING = 2.5e15


class NetworkTrainer:
    """One fold's model, batches and loss: all that the loop in train.py needs besides an optimizer."""

    def __init__(self, plan: TrainingPlan, fold: FoldSpec, accelerator: Accelerator, epochs: float) -> None:
        assert plan.recipe
        self.plan, self.fold, self.accelerator = plan, fold, accelerator
        ((self.backbone, self.tokens),), self.recipe = plan.backbones.items(), plan.recipe
        config, recipe, task, backbone, device = plan.config, self.recipe, plan.task, self.backbone, accelerator.device
        self.precision = precision_of(accelerator)
        self.seed = recipe.seed + 1000 * (fold.number or 0)
        self.shift = fold.shift
        targets = plan.labels(fold.train)
        if plan.teacher:
            targets, positive, _ = plan.teacher.teach(fold.train, targets, config.teacher_weight)
        else:
            positive = positive_weights(recipe.loss, targets, fold.train.langs)
        self.positive_weights = positive
        loss_weights = row_loss_weights(task, targets, positive, recipe.parent_weight)

        tokens, dtype = self.tokens.of(fold.train), DTYPES[self.precision]
        schedule = schedule_steps(tokens.lengths, recipe, not is_packable(backbone.config), self.seed, epochs)
        self.base_dtype = base_dtype(backbone.config, dtype, config.lora)
        self._build_model(loss_weights)
        budget = config.max_tokens_per_batch or pass_budget(self.model, device, config.gradient_checkpointing)
        batcher = choose_batcher(
            backbone.config, backbone.encoder.pad_id, device, dtype, budget, fast=config.fast_path, training=True
        )
        masking = MlmMasking(tokens, backbone.encoder.tokenizer, self.seed) if recipe.mlm_weight else None
        self.batch_source = BatchSource(schedule, tokens, loss_weights, batcher, masking, recipe)
        # fp16 skips steps from the host, and checkpointing saves generator states there: neither can be replayed.
        replayable = self.batch_source.static_shapes and not accelerator.scaler and not config.gradient_checkpointing
        # Other families run transformers' own forward pass, which is free to ask the host too.
        self.batch_source.static_shapes = replayable and is_bert(backbone.config) and cuda_graphs.works(device)
        mlm_token_weight = recipe.mlm_weight * self.batch_source.scale / MlmMasking.most_selected(len(tokens.ids))
        self.loss = Loss(task, recipe.focal_gamma if recipe.loss == "focal" else 0.0, mlm_token_weight)

        work = layer_weights(backbone.config) * float(self.batch_source.sizes.sum()) * len(plan.folds)
        wanted = work > WORTH_COMPILING if config.torch_compile is None else config.torch_compile
        compiled = wanted and batcher.kernel and is_bert(backbone.config)
        self.network = Network(self.model, compiled, masking and masking.mlm_head(backbone.mlm_head)).to(device)
        # Several processes keep their gradients in the buffers that they average.
        self.keeps_gradients = self.shrunk and device.type == "cpu" and accelerator.num_processes == 1
        if self.keeps_gradients:
            embeddings.keep_gradient(self.model)
        self.backend = TorchBackend(Network(self.model), batcher, None if dtype == torch.float32 else dtype)
        if fold is plan.folds[0]:
            log_main(self._describe(compiled))

    def _build_model(self, loss_weights: np.ndarray) -> None:
        plan, config, backbone = self.plan, self.plan.config, self.backbone
        seed_device(CPU, self.seed)
        self.model = model = backbone.classifier(self.base_dtype)
        if not backbone.same_task:
            head.start_at_base_rates(model, plan.task, loss_weights)
        self.adapted = lora.add_adapter(model, config.lora_rank) if config.lora else None
        if config.lora and config.fast_path:
            lora.speed_up(model)
        self.shrunk = config.fast_path and not config.weight_decay
        if self.shrunk:
            embeddings.shrink(model, np.append(self.tokens.tokens.ids, backbone.encoder.tokenizer.all_special_ids))
        if config.gradient_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise UserError(f"{config.model} has no --gradient_checkpointing. Lower --max_tokens_per_batch.")
            # transformers is renaming it, and the new name is not in every version that is supported.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                model.gradient_checkpointing_enable({"use_reentrant": False})
        if config.fast_path and self.accelerator.device.type == "cpu":
            cpu.speed_up(model)

    def seed_step(self, step: int) -> None:
        """Dropout follows from the step, so that a continued run repeats it."""
        entropy = [self.seed, step, self.accelerator.process_index]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        seed_device(self.accelerator.device, seed)

    def validate(self) -> Probabilities:
        posts = self.plan.corpus.validation
        return Probabilities.of(posts, self.plan.task.labels, self._score(posts))

    def finish(self, folder: Path | None) -> dict[str, np.ndarray]:
        """Save the stock model, and score the fold's rows with it exactly as predict.py would."""
        plan, config, backbone, model = self.plan, self.plan.config, self.backbone, self.model
        if self.fold.validates and config.targets == "soft" and not config.teacher:
            head.fold_in_calibration(model, plan.task, self.validate().prob, plan.labels(plan.corpus.validation))
        if self.shift is None and config.loss == "balanced":
            self.shift = self._base_rate_shift()
        if self.shift and any(self.shift):
            head.add_to_logits(model, plan.task, self.shift, self.backend, self.batch_source.tokens)
        if self.shrunk:
            embeddings.restore(model)
        if self.adapted:
            if folder:
                name = backbone.source if backbone.hub_id else plan.flags()["model"]
                on_main(lambda: lora.save_adapter(self.adapted, folder / "adapter", name, backbone.revision))
            model = lora.merge_adapter(self.adapted, self.base_dtype)
        if folder:
            on_main(lambda: backbone.save(model, folder))
        # A model that is stored in the precision of its training is also scored in it.
        pad_id, precision = backbone.encoder.pad_id, self.precision if DTYPES[self.precision] == model.dtype else None
        self.backend = TorchBackend.finished(
            model, pad_id, self.accelerator.device, precision, config.max_tokens_per_batch
        )
        prob = {name: self._score(posts) for name, posts in scored_posts(plan.corpus, self.fold).items()}
        if not all(np.isfinite(own).all() for own in prob.values()):
            raise UserError("The trained model's probabilities are not finite. Lower --learning_rate, or pass --fp32.")
        return prob

    def tilt(self) -> Tilt:
        """Weighting a label's positives by w adds log(w) to the logit that minimises the loss."""
        added = np.log(self.positive_weights) + np.array(self.shift or 0.0)
        if self.plan.task.label_type == "exclusive":
            # Only the gaps between classes matter.
            added -= added.min(axis=1, keepdims=True)
        by_language = {lang: added[rows].mean(axis=0) for lang, rows in language_rows(self.fold.train.langs).items()}
        return {lang: own.tolist() for lang, own in {UNKNOWN_LANGUAGE: added.mean(axis=0), **by_language}.items()}

    def _base_rate_shift(self) -> list[float] | None:
        plan, held_out = self.plan, held_out_posts(self.plan.corpus, self.fold)
        picked = self.fold.train.column("picked")
        sides, skewed = rare_sides(plan.task, plan.labels(self.fold.train)[~picked]), bool(picked.any())
        if not (sides.any() or skewed) or not len(held_out):
            return None
        prob = self._score(held_out)
        return fit_shift(plan.task, partial(shifted, plan.task, prob), plan.labels(held_out), sides, skewed).tolist()

    def _score(self, posts: Posts) -> np.ndarray:
        tokens = self.tokens.of(posts.take(shard_indices(len(posts))))
        return gather_rows(score_tokens(self.backend, self.plan.task, tokens))

    def _describe(self, compiled: bool) -> str:
        batch_source, batcher, accelerator = self.batch_source, self.batch_source.batcher, self.accelerator
        if batcher.packed:
            used = {"packed batches": True, "CUDA graphs": batch_source.static_shapes, "compiled layers": compiled}
            path = ", ".join(name for name, is_used in used.items() if is_used)
        elif self.plan.config.fast_path and not batcher.few_shapes:
            path = f"padded batches, which are slower: {batcher.config.model_type} can't be packed"
        else:
            path = "padded batches"
        where = f"{accelerator.num_processes} x {accelerator.device.type}"
        if accelerator.device.type == "cpu":
            where += f" with {torch.get_num_threads()} threads"
        rows = math.ceil(len(batch_source.tokens) / batch_source.schedule.steps_per_epoch)
        return (
            f"Training for {len(batch_source.schedule.steps):,} steps of about {rows} rows, at a peak rate of "
            f"{self.recipe.learning_rate:g}, on {where} in {self.precision}, with {path}."
        )
