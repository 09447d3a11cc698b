"""Masked-language training beside the task: some tokens are masked, and the model must also predict them.

It adapts the backbone to the posts' languages and style in the same passes, and keeps it from learning posts by heart.
"""

import copy
import math
from typing import Any

import numpy as np
import torch
from torch import nn

from polarkit.models.neural.tokens import Tokens

# Of the tokens, this share is selected for prediction. Of those, this share is masked, and the rest are left.
SELECTED, MASKED = 0.11, 0.85
IGNORED = -1


class MlmMasking:
    """Chooses each step's masked tokens, from the seed and the step alone."""

    def __init__(self, tokens: Tokens, tokenizer: Any, seed: int) -> None:
        self.mask_id, self.seed = tokenizer.mask_token_id, seed
        # The answer is sought among the training texts' own tokens, a third of a multilingual vocabulary at most.
        self.vocabulary = np.setdiff1d(tokens.ids, tokenizer.all_special_ids)
        self.mlm_labels = np.full(len(tokenizer), IGNORED)
        self.mlm_labels[self.vocabulary] = np.arange(len(self.vocabulary))

    @staticmethod
    def most_selected(size: int) -> int:
        return math.ceil(SELECTED * size)

    def mask(self, tokens: Tokens, step: int) -> tuple[Tokens, Tokens]:
        """A step's tokens with some masked, and for each token its label or IGNORED."""
        random = np.random.default_rng([self.seed, step, 1])
        mlm_positions = random.permutation(np.flatnonzero(self.mlm_labels[tokens.ids] != IGNORED))
        mlm_positions = mlm_positions[: self.most_selected(len(tokens.ids))]
        ids, mlm_labels = tokens.ids.copy(), np.full(len(tokens.ids), IGNORED)
        mlm_labels[mlm_positions] = self.mlm_labels[ids[mlm_positions]]
        ids[mlm_positions[: round(MASKED * len(mlm_positions))]] = self.mask_id
        return Tokens(ids, tokens.lengths), Tokens(mlm_labels, tokens.lengths)

    def mlm_head(self, pretrained: nn.Module) -> nn.Module:
        """The backbone's own head, frozen and cut down to the vocabulary."""
        head = copy.deepcopy(pretrained)
        decoder = [module for module in head.modules() if isinstance(module, nn.Linear)][-1]
        # Matrix units want a round size. The extra words are never the answer.
        extra, rows = -len(self.vocabulary) % 64, torch.from_numpy(self.vocabulary).long()
        decoder.weight = nn.Parameter(nn.functional.pad(decoder.weight[rows], (0, 0, 0, extra)))
        decoder.bias = nn.Parameter(nn.functional.pad(decoder.bias[rows], (0, extra), value=-1e4))
        return head.requires_grad_(False)
