"""Stock transformers models, loaded and run in torch."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from polarkit.models.fast import cpu
from polarkit.models.neural import lstm
from polarkit.models.neural.batches import Batcher
from polarkit.models.neural.devices import DTYPES, SCORING_REMEDY, has_bf16, memory_advice, to_device
from polarkit.models.neural.families import is_bert
from polarkit.models.neural.network import Network, choose_batcher
from polarkit.models.neural.streams import in_streams

lstm.register()

# Enough tokens to hide a GPU's launches, and few enough to stay in a CPU's cache.
GPU_BUDGET, CPU_BUDGET = 32768, 2048
NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"
_QUIETING = threading.RLock()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """transformers' load reports list a new head as a fault, and its bars interleave with ours.

    For a backbone without safetensors it would also ask the Hub to convert it, and download it a second time.
    These settings are the whole program's, so they are put back, and threads take turns.
    """
    logger = logging.getLogger("transformers")
    with _QUIETING:
        level, conversion = logger.level, os.environ.get(NO_CONVERSION)
        os.environ.setdefault(NO_CONVERSION, "1")
        hook = transformers.logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **{**options, "disable": True}))
        logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            logger.setLevel(level)
            transformers.logging.set_tqdm_hook(hook)
            if conversion is None:
                del os.environ[NO_CONVERSION]


@quietly()
def load_tokenizer(source: Path | str, **options: Any) -> Any:
    return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False, **options)


@quietly()
def load_model(source: Path | str, auto: Any = None, **options: Any) -> Any:
    """In fp32 by default, whatever is stored: fp16 weights overflow in training, and bf16 weights barely move."""
    options = {"dtype": torch.float32, "trust_remote_code": False, **options}
    return (auto or transformers.AutoModelForSequenceClassification).from_pretrained(source, **options)


@quietly()
def load_for_scoring(folder: Path, device: torch.device, precision: str | None) -> Any:
    """Straight into the type that it will run in, since a large model may not fit in fp32."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return load_model(folder, config=config, dtype=scoring_types(config, config.dtype, device, precision)[0])


def scoring_types(
    config: Any, stored: torch.dtype, device: torch.device, precision: str | None
) -> tuple[torch.dtype, torch.dtype | None]:
    """That of the weights, and that of any autocast. By default a CPU scores as `pipeline()` does."""
    on_gpu = device.type == "cuda"
    if precision:
        return DTYPES[precision], None
    if (stored == torch.bfloat16 and has_bf16(device)) or (stored == torch.float16 and on_gpu):
        return stored, None
    # This family stays within fp16's range, where rounding is eight times finer than in bf16.
    if on_gpu and is_bert(config):
        return torch.float16, None
    return torch.float32, torch.bfloat16 if on_gpu and has_bf16(device) else None


def cast_weights(model: Any, dtype: torch.dtype) -> Any:
    """`model.to` would round the buffers too, and with them the frequencies of rotary position embeddings."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


class TorchBackend:
    """Runs a network over batches, without gradients."""

    def __init__(self, network: Network, batcher: Batcher, autocast: torch.dtype | None = None) -> None:
        self.network = network
        self.batcher = batcher
        self.autocast = autocast

    @classmethod
    def finished(
        cls,
        model: Any,
        pad_id: int,
        device: torch.device,
        precision: str | None = None,
        budget: int | None = None,
        network: type[Network] = Network,
    ) -> "TorchBackend":
        """Take over a model that will train no more."""
        dtype, autocast = scoring_types(model.config, model.dtype, device, precision)
        model = cast_weights(model.to(device).requires_grad_(False), dtype)
        budget = budget or (GPU_BUDGET if device.type == "cuda" else CPU_BUDGET)
        if device.type == "cpu":
            cpu.speed_up(model)
            if is_bert(model.config):
                cpu.fuse_for_inference(model, budget)
        batcher = choose_batcher(model.config, pad_id, device, autocast or dtype, budget, fast=True, training=False)
        return cls(network(model), batcher, autocast)

    def logits(self, batches: Iterable[dict[str, Any]]) -> np.ndarray:
        self.network.eval()
        cores, batches = torch.get_num_threads(), iter(batches)
        first = list(islice(batches, 2 * cores))
        # Some other architectures change their own state as they run. A few batches are done sooner by all cores.
        if self.batcher.packed and self.network.model.device.type == "cpu" and len(first) == 2 * cores > 2:
            try:
                logits = in_streams(self._run, chain(first, batches), cores, _use_one_thread)
            finally:
                # The streams' setting is also the default of any thread that starts later.
                torch.set_num_threads(cores)
        else:
            logits = list(map(self._run, chain(first, batches)))
        # One copy back at the end, so that the device never waits for the host.
        return torch.cat(logits).float().cpu().numpy()

    def _run(self, batch: dict[str, Any]) -> torch.Tensor:
        device = self.network.model.device
        autocast = torch.autocast(device.type, self.autocast, enabled=self.autocast is not None)
        with torch.no_grad(), autocast, memory_advice(SCORING_REMEDY):
            return self.network(to_device(batch, device))["logits"]


def _use_one_thread() -> None:
    # A thread's first question makes torch set its count, which would otherwise undo the next line later.
    torch.get_num_threads()
    torch.set_num_threads(1)
