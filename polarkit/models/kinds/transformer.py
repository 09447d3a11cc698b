"""A fine-tuned transformer, which is the kind of any --model that is a Hub id or a folder."""

from pathlib import Path
from typing import TYPE_CHECKING

from polarkit.models.kind import NetworkKind
from polarkit.models.runs import Run
from polarkit.registry import MODEL_KINDS
from polarkit.settings.config import ModelOptions
from polarkit.tasks import Task

if TYPE_CHECKING:
    from polarkit.models.neural.backbone import Backbone
    from polarkit.models.portable.exporter import Exporter
    from polarkit.models.portable.graph import Value


@MODEL_KINDS.register
class Transformer(NetworkKind):
    """It is saved as a stock model, which needs none of polarkit's code."""

    name = "transformer"
    description = "A fine-tuned transformer"
    is_default = True
    opens_in_pipeline = True
    supports_lora = True
    can_export = True
    is_pretrained = True

    def open_backbone(self, options: ModelOptions, task: Task) -> "Backbone":
        from polarkit.models.neural.backbone import Backbone

        return Backbone("--model", options.model, options, task)

    def export(self, run: Run, folder: Path, exporter: "Exporter") -> list["Value"]:
        return [exporter.add_network(own) for own in run.model_folders(folder)]
