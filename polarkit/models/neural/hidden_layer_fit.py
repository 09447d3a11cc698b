"""Training a probe's hidden layer. The settings were chosen out of fold on POLAR, where those near them did as well."""

import numpy as np
import torch
from torch.nn.functional import softplus

from polarkit.data.posts import UNKNOWN_LANGUAGE
from polarkit.models.classic.hidden_layer import HiddenLayer
from polarkit.models.neural.devices import DTYPES, fastest_on_cpu
from polarkit.models.neural.seeding import CPU

UNITS, EPOCHS, BATCH_ROWS = 256, 10, 256
RATE, WARMUP, WEIGHT_DECAY, DROPOUT = 1e-3, 0.05, 0.1, 0.3
# A language's changes to the output weights are scaled by this, so that they are learnt more slowly than the shared.
OWN_PACE = 0.3
# This share of the rows is shown without its language, for the languages that have no weights of their own.
WITHOUT_LANGUAGE = 0.05
# Drawing a mask for each row would take as long as the step, so a step takes a stretch of this many.
MASKS = 8 * BATCH_ROWS


class _Network(torch.nn.Module):
    """Languages are numbers, and 0 is the unknown one."""

    def __init__(self, width: int, start: torch.Tensor, generator: torch.Generator) -> None:
        """`start` holds each language's first intercepts."""
        super().__init__()
        languages, labels = start.shape

        def drawn(inputs: int, outputs: int) -> torch.Tensor:
            return torch.empty(inputs, outputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)

        self.weights = torch.nn.Parameter(drawn(width, UNITS))
        self.shared_output = torch.nn.Parameter(drawn(UNITS, labels))
        self.own_output = torch.nn.Parameter(torch.zeros(UNITS, languages, labels))
        self.shared_bias = torch.nn.Parameter(torch.zeros(UNITS))
        self.own_bias = torch.nn.Parameter(torch.zeros(languages, UNITS))
        self.intercept = torch.nn.Parameter(start)

    def output(self) -> torch.Tensor:
        return self.shared_output[:, None] + OWN_PACE * self.own_output

    def bias(self) -> torch.Tensor:
        return self.shared_bias + self.own_bias

    def forward(self, states: torch.Tensor, codes: torch.Tensor, kept_units: torch.Tensor) -> torch.Tensor:
        units = (states @ self.weights.to(states.dtype) + self.bias().index_select(0, codes)).relu() * kept_units
        by_language = torch.tensordot(units, self.output(), dims=1) + self.intercept
        return by_language[torch.arange(len(codes)), codes]


@torch.enable_grad()
def fit_hidden_layer(
    states: np.ndarray,
    sides: np.ndarray,
    rows_by_language: dict[str, np.ndarray],
    share: np.ndarray,
    seed: int,
    precision: str | None,
) -> HiddenLayer:
    """`states` are centred and about 1 long. `sides` say how much each row counts for and against each label."""
    names, codes = [UNKNOWN_LANGUAGE, *rows_by_language], torch.zeros(len(states), dtype=torch.long)
    for code, rows in enumerate(rows_by_language.values(), 1):
        codes[rows] = code
    generator, width = torch.Generator().manual_seed(seed), states.shape[1]
    network = _Network(width, _base_logits(sides, rows_by_language), generator)
    decayed = [network.weights, network.shared_output, network.own_output]
    offsets = [network.shared_bias, network.own_bias, network.intercept]
    groups = [{"params": decayed, "weight_decay": WEIGHT_DECAY}, {"params": offsets, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, RATE, fused=True)

    dtype = torch.float32 if precision == "fp32" else DTYPES[fastest_on_cpu(CPU, width)]
    inputs, (positive, negative) = torch.from_numpy(states).to(dtype), torch.from_numpy(sides)
    kept = (torch.rand(MASKS + BATCH_ROWS, width + UNITS, generator=generator) >= DROPOUT) / (1 - DROPOUT)
    # The first weights suit states whose every number has a spread of 1.
    kept_states, kept_units = (kept[:, :width] * width**0.5).to(dtype), kept[:, width:]
    batches = [
        rows for _ in range(EPOCHS) for rows in torch.randperm(len(codes), generator=generator).split(BATCH_ROWS)
    ]
    for step, batch in enumerate(batches):
        for group in optimizer.param_groups:
            group["lr"] = RATE * min((step + 1) / len(batches) / WARMUP, (1 - step / len(batches)) / (1 - WARMUP))
        start = int(torch.randint(MASKS, (), generator=generator))
        masks = slice(start, start + len(batch))
        shown = codes[batch] * (torch.rand(len(batch), generator=generator) >= WITHOUT_LANGUAGE)
        logits = network(inputs.index_select(0, batch).mul_(kept_states[masks]), shown, kept_units[masks])
        loss = positive[batch] * softplus(-logits) + negative[batch] * softplus(logits)
        optimizer.zero_grad()
        (loss.sum() / BATCH_ROWS).backward()
        optimizer.step()

    network.requires_grad_(False)
    arrays = {"bias": network.bias(), "output": network.output().transpose(0, 1), "intercept": network.intercept}
    by_language = {name: {key: own[code].numpy() for key, own in arrays.items()} for code, name in enumerate(names)}
    return HiddenLayer((network.weights * width**0.5).numpy(), by_language, share)


def _base_logits(sides: np.ndarray, rows_by_language: dict[str, np.ndarray]) -> torch.Tensor:
    """Each label's odds in all rows, and then in each language. One that lacks a label takes those of all rows."""
    pooled = sides.sum(axis=1) + 1
    prior = 2 * pooled / pooled.sum(axis=0)
    counts = np.stack([pooled, *(sides[:, rows].sum(axis=1) + prior for rows in rows_by_language.values())])
    return torch.from_numpy(np.log(counts[:, 0] / counts[:, 1]))
