"""Training only the rows of the embedding table that the data uses.

Without weight decay AdamW never moves a row whose gradient is always 0, so leaving those out is exact.
"""

from typing import Any

import numpy as np
import torch
from torch import nn


class UsedRows(nn.Embedding):
    """Stands in for a table. It takes the same ids, and the whole table waits on the CPU."""

    def __init__(self, table: nn.Embedding, ids: np.ndarray) -> None:
        used = torch.from_numpy(np.unique(ids[ids < table.num_embeddings])).long()
        places = torch.zeros(table.num_embeddings, dtype=torch.long).index_put_((used,), torch.arange(len(used)))
        padding = int(places[table.padding_idx]) if table.padding_idx in used.tolist() else None
        super().__init__(len(used), table.embedding_dim, padding, _weight=table.weight.detach()[used])
        self.register_buffer("places", places, persistent=False)
        # In a tuple, torch neither moves nor trains them.
        self.whole = (table, used)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return super().forward(self.places[ids])


def shrink(model: Any, ids: np.ndarray) -> None:
    """`ids` must hold every token that the model will see until `restore`."""
    table = model.get_input_embeddings()
    if type(table) is nn.Embedding and table.weight.requires_grad:
        owners = [name for name, weight in model.named_parameters(remove_duplicate=False) if weight is table.weight]
        # Encoder-decoder models share the table, and add tokens of their own.
        if len(owners) == 1 and not model.config.is_encoder_decoder:
            model.set_input_embeddings(UsedRows(table, ids))


def keep_gradient(model: Any) -> None:
    """On a CPU, a fresh table of zeros costs a third of a step. From here on, rows are added into a lasting one."""
    rows = model.get_input_embeddings()
    if isinstance(rows, UsedRows):
        rows.sparse, rows.weight.grad = True, torch.zeros_like(rows.weight)


def restore(model: Any) -> None:
    rows = model.get_input_embeddings()
    if isinstance(rows, UsedRows):
        table, used = rows.whole
        table.weight.detach()[used] = rows.weight.detach().cpu()
        model.set_input_embeddings(table)
