"""A bidirectional LSTM over fixed word vectors. The network itself is in `neural/lstm.py`."""

from types import MappingProxyType
from typing import TYPE_CHECKING

from polarkit.errors import UserError
from polarkit.models.kind import NetworkKind
from polarkit.registry import MODEL_KINDS
from polarkit.settings.config import ModelOptions
from polarkit.tasks import Task

if TYPE_CHECKING:
    from polarkit.models.neural.backbone import Backbone


@MODEL_KINDS.register
class Lstm(NetworkKind):
    """It starts from random weights, so it trains for longer, and at one high rate."""

    name = "lstm"
    description = "An LSTM over word vectors"
    recipe_defaults = MappingProxyType(
        {"num_train_epochs": 15, "learning_rate": 2e-3, "layer_decay": 1.0, "head_lr_multiplier": 1.0}
    )
    # It is small, and has nothing to gain from fewer bits.
    precision = "fp32"

    def check(self, options: ModelOptions) -> None:
        if not options.word_vectors:
            raise UserError("--model lstm needs --word_vectors FILE.")
        super().check(options)

    def open_backbone(self, options: ModelOptions, task: Task) -> "Backbone":
        from polarkit.models.neural.backbone import WordVectors

        return WordVectors("--word_vectors", str(options.word_vectors), options, task)
