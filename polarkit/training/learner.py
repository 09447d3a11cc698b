"""One network in training: how it is made ready for the loop, validated, and turned back into a stock model."""

import math
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import set_seed

from polarkit.data.posts import Posts
from polarkit.errors import UserError
from polarkit.models import cpu
from polarkit.models.batches import is_packable
from polarkit.models.devices import DTYPES, training_precision
from polarkit.models.network import Network, choose_batcher
from polarkit.models.scoring import score_tokens
from polarkit.models.transformer import TorchBackend
from polarkit.probabilities import Probabilities
from polarkit.processes import gather_rows, join, on_main, own_rows, say
from polarkit.training import embeddings, head, lora
from polarkit.training.base_rates import fit_shift, rare_sides, shifted
from polarkit.training.jobs import Job, held_out_posts, scored_posts
from polarkit.training.losses import Loss, coefficients, positive_weights
from polarkit.training.masking import Masking
from polarkit.training.steps import Feed, plan_steps
from polarkit.training.study import Study

# Tokens in one forward and backward pass. A larger step accumulates.
GPU_BUDGET, CPU_BUDGET = 8192, 2048
# Compiling takes some 15 seconds and saves a sixth. A run of this many tokens times weights repays that on an H100.
WORTH_COMPILING = 2.5e15
# From this many weights, a frozen backbone is worth keeping in bf16.
LARGE = 5e8


def start_accelerator(study: Study) -> Accelerator:
    args, device = study.args, join().device
    args.precision = args.precision or (
        "fp32" if study.kind == "lstm" else training_precision(device, study.backbone.width)
    )
    if args.precision == "fp16" and device.type == "cpu":
        say("fp16 needs a GPU, so this run uses fp32.")
        args.precision = "fp32"
    try:
        accelerator = Accelerator(
            mixed_precision=args.precision.replace("fp32", "no"),
            cpu=device.type == "cpu",
            log_with=args.report_to,
            project_dir=args.output_dir / "logs",
            # Processes may take different numbers of passes in a step, so a pass must not talk to the others.
            kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)],
        )
    except ValueError as error:
        raise UserError(f"Accelerate refused these settings: {error}") from None
    if args.report_to and not accelerator.log_with:
        raise UserError(f"--report_to {' '.join(args.report_to)} needs that tracker's package. Install it with pip.")
    accelerator.init_trackers("polarkit", {name: str(value) for name, value in study.flags().items()})
    return accelerator


class Learner:
    def __init__(self, study: Study, job: Job, accelerator: Accelerator, epochs: float) -> None:
        self.study, self.job, self.accelerator = study, job, accelerator
        args, task, backbone, device = study.args, study.task, study.backbone, accelerator.device
        self.seed = args.seed + 1000 * (job.fold or 0)
        self.shift = job.shift
        targets = study.labels(job.train)
        if args.teacher:
            targets, positive, _ = study.teacher.teach(job.train, targets, args.teacher_weight)
        else:
            positive = positive_weights(args.loss, targets, job.train.langs)
        pushes = coefficients(task, targets, positive, args.parent_weight)

        tokens, dtype = study.tokens.of(job.train), DTYPES[args.precision]
        plan = plan_steps(tokens.lengths, args, not is_packable(backbone.config), self.seed, epochs)
        budget = args.max_tokens_per_batch or (GPU_BUDGET if device.type == "cuda" else CPU_BUDGET)
        batcher = choose_batcher(
            backbone.config, backbone.encoder.pad_id, device, dtype, budget, fast=args.fast_path, training=True
        )
        masking = Masking(tokens, backbone.encoder.tokenizer, self.seed) if args.mlm_weight else None
        self.feed = Feed(plan, tokens, pushes, batcher, masking, args)
        # fp16 skips steps from the host, and checkpointing saves generator states there: neither can be replayed.
        self.feed.fixed &= not accelerator.scaler and not args.gradient_checkpointing
        word_weight = args.mlm_weight * self.feed.scale / Masking.most_asked(len(tokens.ids))
        self.loss = Loss(task, args.focal_gamma if args.loss == "focal" else 0.0, word_weight)

        weights = 12 * backbone.width**2 * getattr(backbone.config, "num_hidden_layers", 1)
        self._build_model(pushes, frozen_bf16=args.lora and dtype == torch.bfloat16 and weights > LARGE)
        long_run = weights * float(self.feed.sizes.sum()) * len(study.jobs) > WORTH_COMPILING
        compiled = batcher.kernel and (long_run if args.torch_compile is None else args.torch_compile)
        self.network = Network(self.model, compiled, masking and masking.word_head(backbone.word_head)).to(device)
        # Several processes keep their gradients in the buffers that they average.
        self.keeps_gradients = self.shrunk and device.type == "cpu" and accelerator.num_processes == 1
        if self.keeps_gradients:
            embeddings.keep_gradient(self.model)
        self.backend = TorchBackend(Network(self.model), batcher, None if dtype == torch.float32 else dtype)
        if job is study.jobs[0]:
            say(self._describe(compiled))

    def _build_model(self, pushes: np.ndarray, frozen_bf16: bool) -> None:
        study, args, backbone = self.study, self.study.args, self.study.backbone
        set_seed(self.seed)
        self.model = model = backbone.classifier(frozen_bf16)
        if not backbone.same_task:
            head.start_at_base_rates(model, study.task, pushes)
        self.adapted = lora.add_adapter(model, args.lora_rank) if args.lora else None
        self.shrunk = study.kind == "transformer" and args.fast_path and not args.weight_decay
        if self.shrunk:
            embeddings.shrink(model, np.append(study.tokens.tokens.ids, backbone.encoder.tokenizer.all_special_ids))
        if args.gradient_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise UserError(f"{backbone.ref} has no --gradient_checkpointing. Lower --max_tokens_per_batch.")
            # transformers is renaming it, and the new name is not in every version that is supported.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                model.gradient_checkpointing_enable({"use_reentrant": False})
        if args.fast_path and self.accelerator.device.type == "cpu":
            cpu.speed_up(model)

    def seed_step(self, step: int) -> None:
        """Dropout follows from the step, so that a continued run repeats it."""
        entropy = [self.seed, step, self.accelerator.process_index]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        (torch.cuda if self.accelerator.device.type == "cuda" else torch).manual_seed(seed)

    def validate(self) -> Probabilities:
        posts = self.study.corpus.validation
        return Probabilities.of(posts, self.study.task.labels, self._score(posts))

    def finish(self, folder: Path | None) -> dict[str, np.ndarray]:
        """Save the stock model, and score the job's rows with it exactly as predict.py would."""
        study, args, model = self.study, self.study.args, self.model
        if self.job.validates and args.targets == "soft" and not args.teacher:
            head.calibrate(model, study.task, self.validate().prob, study.labels(study.corpus.validation))
        if self.shift is None and args.loss == "balanced":
            self.shift = self._base_rate_shift()
        if self.shift and any(self.shift):
            head.add_to_logits(model, study.task, self.shift, self.backend, self.feed.tokens)
        if self.shrunk:
            embeddings.restore(model)
        if self.adapted:
            if folder:
                name = study.backbone.source if study.backbone.hub_id else study.flags()["model"]
                on_main(lambda: lora.save_adapter(self.adapted, folder / "adapter", name, **study.backbone.options))
            model = lora.merge(self.adapted)
        if folder:
            on_main(lambda: study.backbone.save(model, folder))
        pad_id, precision = study.backbone.encoder.pad_id, "fp32" if args.precision == "fp32" else None
        self.backend = TorchBackend.finished(
            model, pad_id, self.accelerator.device, precision, args.max_tokens_per_batch
        )
        prob = {name: self._score(posts) for name, posts in scored_posts(study.corpus, self.job).items()}
        if not all(np.isfinite(own).all() for own in prob.values()):
            raise UserError("The trained model's probabilities are not finite. Lower --learning_rate, or pass --fp32.")
        return prob

    def _base_rate_shift(self) -> list[float] | None:
        study, held_out = self.study, held_out_posts(self.study.corpus, self.job)
        sides = rare_sides(study.task, study.labels(self.job.train))
        if not sides.any() or not len(held_out):
            return None
        prob = self._score(held_out)
        return fit_shift(study.task, partial(shifted, study.task, prob), study.labels(held_out), sides).tolist()

    def _score(self, posts: Posts) -> np.ndarray:
        tokens = self.study.tokens.of(posts.take(own_rows(len(posts))))
        return gather_rows(score_tokens(self.backend, self.study.task, tokens))

    def _describe(self, compiled: bool) -> str:
        args, feed, batcher, accelerator = self.study.args, self.feed, self.feed.batcher, self.accelerator
        if batcher.packed:
            path = "packed batches" + ", CUDA graphs" * feed.fixed + ", compiled layers" * compiled
        else:
            path = (
                "padded batches" + f", which are slower: {batcher.config.model_type} can't be packed" * args.fast_path
            )
        where = f"{accelerator.num_processes} x {accelerator.device.type}"
        if accelerator.device.type == "cpu":
            where += f" with {torch.get_num_threads()} threads"
        rows = math.ceil(len(feed.tokens) / feed.plan.steps_per_epoch)
        return (
            f"Training for {len(feed.plan.steps):,} steps of about {rows} rows, at a peak rate of "
            f"{args.learning_rate:g}, on {where} in {args.precision}, with {path}."
        )
