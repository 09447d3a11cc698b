"""Masked-language training beside the task: some tokens are hidden, and the model must also name them.

It adapts the backbone to the posts' languages and style in the same passes, and keeps it from learning posts by heart.
"""

import copy
import math
from typing import Any

import numpy as np
import torch
from torch import nn

from polarkit.models.tokens import Tokens

# Of the tokens, this share is asked for. Of those, this share is hidden, and the rest stay to be confirmed.
ASKED, HIDDEN = 0.11, 0.85
NOT_ASKED = -1


class Masking:
    def __init__(self, tokens: Tokens, tokenizer: Any, seed: int) -> None:
        self.mask_id, self.seed = tokenizer.mask_token_id, seed
        # The answer is sought among the training texts' own tokens, a third of a multilingual vocabulary at most.
        self.vocabulary = np.setdiff1d(tokens.ids, tokenizer.all_special_ids)
        self.answers = np.full(len(tokenizer), NOT_ASKED)
        self.answers[self.vocabulary] = np.arange(len(self.vocabulary))

    @staticmethod
    def most_asked(size: int) -> int:
        return math.ceil(ASKED * size)

    def hide(self, tokens: Tokens, step: int) -> tuple[Tokens, Tokens]:
        """A step's tokens with some hidden, and for each token its answer or NOT_ASKED."""
        random = np.random.default_rng([self.seed, step, 1])
        asked = random.permutation(np.flatnonzero(self.answers[tokens.ids] != NOT_ASKED))
        asked = asked[: self.most_asked(len(tokens.ids))]
        ids, answers = tokens.ids.copy(), np.full(len(tokens.ids), NOT_ASKED)
        answers[asked] = self.answers[ids[asked]]
        ids[asked[: round(HIDDEN * len(asked))]] = self.mask_id
        return Tokens(ids, tokens.lengths), Tokens(answers, tokens.lengths)

    def word_head(self, pretrained: nn.Module) -> nn.Module:
        """The backbone's own head, frozen and cut down to the vocabulary."""
        head = copy.deepcopy(pretrained)
        decoder = [module for module in head.modules() if isinstance(module, nn.Linear)][-1]
        # Matrix units want a round size. The extra words are never the answer.
        extra, rows = -len(self.vocabulary) % 64, torch.from_numpy(self.vocabulary).long()
        decoder.weight = nn.Parameter(nn.functional.pad(decoder.weight[rows], (0, 0, 0, extra)))
        decoder.bias = nn.Parameter(nn.functional.pad(decoder.bias[rows], (0, extra), value=-1e4))
        return head.requires_grad_(False)
