"""The pretrained model that a run starts from, and the stock model that it leaves behind."""

import copy
import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from polarkit.errors import UserError
from polarkit.models.neural import lstm
from polarkit.models.neural.backend import load_model, load_tokenizer, quietly
from polarkit.models.neural.families import is_bert, most_tokens, text_config
from polarkit.models.neural.older_transformers import make_readable
from polarkit.models.neural.padding_free import language_model
from polarkit.models.neural.pooling import load_body
from polarkit.models.neural.seeding import CPU, own_generators, seed_device
from polarkit.models.neural.tokens import Encoder
from polarkit.settings.config import ModelOptions
from polarkit.storage import hub
from polarkit.storage.files import content_hash
from polarkit.storage.hub_faults import hub_errors
from polarkit.storage.records import record_path
from polarkit.tasks import Task

MAX_LENGTH = 256
# Each file is put together in memory, so this bounds what saving a large model needs.
SHARD_SIZE = "5GB"
MODEL_FILES = ("config.json", "*token*", "vocab.*", "*.safetensors", "pytorch_model*.bin")
# Lists in a configuration that must have an entry for each layer.
SETTINGS_BY_LAYER = ("layer_types", "mlp_layer_types", "attention_window", "no_rope_layers")


class Backbone:
    """A pretrained model's configuration and tokenizer, set up for a task. Its weights are loaded when asked for."""

    def __init__(self, flag: str, ref: str, options: ModelOptions, task: Task) -> None:
        """`flag` is the one that named `ref`, for messages."""
        self.flag, self.ref = flag, ref
        self.source, self.revision = hub.split_revision(ref)
        if record_path(Path(ref)) and not Path(ref, "config.json").exists():
            raise UserError(f"{flag} {ref} holds no fine-tuned transformer. Name a run that pipeline() can load.")
        self.config, tokenizer = self._open()
        self.text_config = text_config(self.config)
        if not hasattr(self.text_config, "hidden_size"):
            raise UserError(f"{flag} {ref} is a {self.config.model_type} model, which polarkit can't train yet.")
        shortening = self._shortening(options.layers)
        self.text_config.update(shortening)
        # A probe stores the model without the task's labels.
        self.body_config = copy.deepcopy(self.config)
        self.hub_id = None if Path(self.source).exists() else ref
        self.same_task = tuple(name for _, name in sorted(self.config.id2label.items())) == task.classes
        saved_as = (self.config.architectures or [""])[0]
        # That head reads the states of the last layer, so it is of no use to a shortened model.
        has_last_layer = is_bert(self.config) and not shortening
        self.has_mlm_head = has_last_layer and saved_as.endswith(("ForMaskedLM", "ForPreTraining"))
        self.width: int = self.text_config.hidden_size

        # A decoder has no padding token, and finds a text's last token by the one in its config.
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        if tokenizer.pad_token is None:
            raise UserError(f"The tokenizer of {flag} {ref} has no padding or end token. Save it with a pad_token.")
        if getattr(self.text_config, "pad_token_id", None) is None or not self._is_encoder():
            self.config.pad_token_id = self.text_config.pad_token_id = tokenizer.pad_token_id
        tokenizer.model_max_length = self._length(options.max_length, tokenizer.model_max_length)
        self.encoder = Encoder(tokenizer, options.text_preparation)
        self.config.id2label = dict(enumerate(task.classes))
        self.config.label2id = {name: index for index, name in enumerate(task.classes)}
        self.config.problem_type = task.problem_type
        self.text_config.use_cache = False

    def fingerprint(self) -> str:
        """A checkpoint holds only the weights that train, so the others must not change under it."""
        if self.hub_id:
            # The cache names a snapshot's folder after its commit.
            return Path(self.load(transformers.utils.cached_file, filename="config.json")).parent.name
        folder = Path(self.source)
        return content_hash(
            folder, {file for pattern in MODEL_FILES for file in folder.glob(pattern) if file.is_file()}
        )

    def classifier(self, dtype: torch.dtype) -> Any:
        """A fresh model, on the CPU."""
        model = self.load(load_model, config=self.config, dtype=dtype, ignore_mismatched_sizes=True)
        if self.text_config is not self.config:
            # No text reaches a vision tower.
            model.base_model.requires_grad_(False)
            language_model(model).requires_grad_(True)
        return model

    def body(self) -> Any:
        """The model without a head. A pooler that the checkpoint lacks is drawn at random, and the same each time."""
        with own_generators():
            seed_device(CPU, 0)
            return self.load(load_body, config=self.body_config)

    @cached_property
    def mlm_head(self) -> Any:
        options = {"dtype": torch.float32, "trust_remote_code": False}
        model = self.load(transformers.AutoModelForMaskedLM.from_pretrained, **options)
        return next(part for part in model.children() if part is not model.base_model)

    def save(self, model: Any, folder: Path) -> None:
        with quietly():
            model.save_pretrained(folder, max_shard_size=SHARD_SIZE)
        tokenizer = self.encoder.tokenizer
        # Some tokenizers remember where they were loaded from.
        for name, value in list(tokenizer.init_kwargs.items()):
            if name == "name_or_path" or (name.endswith("_file") and isinstance(value, str)):
                del tokenizer.init_kwargs[name]
        tokenizer.save_pretrained(folder)
        with quietly():
            make_readable(folder, model, tokenizer)

    def _open(self) -> tuple[Any, Any]:
        config = self.load(transformers.AutoConfig.from_pretrained, trust_remote_code=False)
        tokenizer = self.load(load_tokenizer)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UserError(f"{self.flag} {self.ref} has no tokenizer files. Save its tokenizer beside its weights.")
        return config, tokenizer

    def _shortening(self, layers: int | None) -> dict[str, Any]:
        """The changes to the configuration after which only the first `layers` are built and loaded."""
        depth = getattr(self.text_config, "num_hidden_layers", None)
        if layers in (None, depth):
            return {}
        # Funnel derives its depth from blocks, and ALBERT deals a few shared layers out over it.
        is_a_stack = not hasattr(self.config, "block_sizes") and getattr(self.config, "num_hidden_groups", 1) == 1
        if depth is None or self.config.is_encoder_decoder or not is_a_stack:
            raise UserError(f"{self.flag} {self.ref} is not one stack of layers, so --layers can't shorten it.")
        if layers > depth:
            raise UserError(f"{self.flag} {self.ref} has only {depth} layers. Lower --layers.")
        by_layer = {name: getattr(self.text_config, name, None) for name in SETTINGS_BY_LAYER}
        return {"num_hidden_layers": layers} | {
            name: values[:layers] for name, values in by_layer.items() if isinstance(values, list)
        }

    def _is_encoder(self) -> bool:
        return type(self.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING

    def _length(self, asked: int | None, tokenizer_limit: int) -> int:
        limit = most_tokens(self.config) or tokenizer_limit
        if asked and asked > limit:
            raise UserError(f"{self.ref} reads at most {limit} tokens. Lower --max_length.")
        return asked or min(MAX_LENGTH, limit)

    def load(self, loader: Any, **options: Any) -> Any:
        try:
            with hub_errors(self.ref), quietly():
                return loader(self.source, revision=self.revision, **options)
        except (ValueError, SafetensorError) as error:
            reason = str(error).partition("\n")[0]
            raise UserError(f"{self.flag} {self.ref} can't be loaded as a text classifier: {reason}") from None


class WordVectors(Backbone):
    """A file of word vectors, as the backbone of an LSTM."""

    def _open(self) -> tuple[Any, Any]:
        tokenizer, self.vectors = lstm.read_vectors(Path(self.ref))
        return lstm.LstmConfig(*self.vectors.shape), tokenizer

    def fingerprint(self) -> str:
        return hashlib.sha256(self.vectors.tobytes()).hexdigest()

    def classifier(self, dtype: torch.dtype) -> Any:
        model = lstm.LstmClassifier(self.config)
        model.embed_tokens.weight.copy_(torch.from_numpy(self.vectors))
        return model
