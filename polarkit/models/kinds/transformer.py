"""A fine-tuned transformer, which is the kind of any --model that is a Hub id or a folder."""

from typing import TYPE_CHECKING

from polarkit.models.kind import NetworkKind
from polarkit.registry import MODEL_KINDS
from polarkit.settings.config import ModelOptions
from polarkit.tasks import Task

if TYPE_CHECKING:
    from polarkit.models.neural.backbone import Backbone


@MODEL_KINDS.register
class Transformer(NetworkKind):
    """It is saved as a stock model, which needs none of polarkit's code."""

    name = "transformer"
    description = "A fine-tuned transformer"
    is_default = True
    opens_in_pipeline = True
    supports_lora = True
    is_pretrained = True

    def open_backbone(self, options: ModelOptions, task: Task) -> "Backbone":
        from polarkit.models.neural.backbone import Backbone

        return Backbone("--model", options.model, options, task)
