"""An Accelerator for one training, which leaves the process as it found it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState, GradientState, PartialState

from polarkit.commands import in_command
from polarkit.distributed import init_distributed, log_main, process_count
from polarkit.errors import UserError
from polarkit.models.kind import NetworkKind
from polarkit.models.neural.devices import check_gpu, training_precision
from polarkit.models.neural.families import is_packable
from polarkit.models.neural.seeding import own_generators
from polarkit.training.plan import TrainingPlan


@contextlib.contextmanager
def accelerator_for(plan: TrainingPlan, log_folder: Path) -> Iterator[Accelerator]:
    # Taking the CPU's generator keeps other threads' trainings out, and so away from Accelerate's state too.
    with own_generators(), _own_accelerate_state(), own_generators(init_distributed().device):
        accelerator = _start(plan, log_folder)
        try:
            with torch.inference_mode(False), torch.enable_grad():
                yield accelerator
        except BaseException:
            # Trackers report a failure if a command ends with them open. A program must go on to its next run.
            if not in_command():
                _finish_trackers(accelerator)
            raise
        _finish_trackers(accelerator)


def _finish_trackers(accelerator: Accelerator) -> None:
    for tracker in accelerator.trackers:
        tracker.finish()


def precision_of(accelerator: Accelerator) -> str:
    return "fp32" if accelerator.mixed_precision == "no" else str(accelerator.mixed_precision)


def _start(plan: TrainingPlan, log_folder: Path) -> Accelerator:
    assert isinstance(plan.kind, NetworkKind)
    (backbone,) = plan.backbones
    config, device = plan.config, init_distributed().device
    check_gpu(device)
    precision = config.precision or plan.kind.precision or training_precision(device, backbone.width)
    if precision == "fp16" and device.type == "cpu":
        log_main("fp16 needs a GPU, so this run uses fp32.")
        precision = "fp32"
    trackers = [name for name in config.report_to or () if name != "none"]
    sharing = DistributedDataParallelKwargs(
        # Processes may take different numbers of passes in a step, so a pass must not talk to the others.
        broadcast_buffers=False,
        gradient_as_bucket_view=True,
        # Some architectures, such as XLNet and BigBird, have weights that their classifier never reads.
        # The search slows each step, and the tests show that the packed families have none.
        find_unused_parameters=not is_packable(backbone.config),
    )
    try:
        accelerator = Accelerator(
            mixed_precision="no" if precision == "fp32" else precision,
            cpu=device.type == "cpu",
            log_with=trackers or None,
            project_dir=log_folder,
            kwargs_handlers=[sharing],
        )
    except ValueError as error:
        raise UserError(f"Accelerate refused these settings: {error}") from None
    if trackers and not accelerator.log_with:
        raise UserError(f"--report_to {' '.join(trackers)} needs that tracker's package. Install it with pip.")
    accelerator.init_trackers("polarkit", {name: str(value) for name, value in plan.flags().items()})
    return accelerator


@contextlib.contextmanager
def _own_accelerate_state() -> Iterator[None]:
    """Accelerate keeps the first precision that it is given. The next training, or the caller, may want another."""
    # Launched processes keep the group that they have joined.
    classes = [AcceleratorState, GradientState, *([PartialState] if process_count() == 1 else [])]
    callers = [dict(cls._shared_state) for cls in classes]
    for cls in classes:
        cls._shared_state.clear()
    try:
        yield
    finally:
        for cls, state in zip(classes, callers, strict=True):
            cls._shared_state.clear()
            cls._shared_state.update(state)
