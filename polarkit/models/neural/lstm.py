"""An LSTM over fixed word vectors, shaped as a transformers model so that it trains and scores like one."""

from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from torch import nn
from transformers.modeling_outputs import SequenceClassifierOutput

from polarkit.errors import UserError

MODEL_TYPE = "polarkit-lstm"
# word2vec files list the commonest words first. The rest would multiply a run's size for few more matches.
MAX_WORDS = 500_000
SPECIAL = ("[PAD]", "[UNK]")


class LstmConfig(transformers.PreTrainedConfig):
    """The sizes of the vocabulary, the word vectors and each direction's state."""

    model_type = MODEL_TYPE

    def __init__(self, vocab_size: int = 2, vector_size: int = 300, hidden_size: int = 128, **options: Any) -> None:
        self.vocab_size, self.vector_size, self.hidden_size = vocab_size, vector_size, hidden_size
        super().__init__(**options)


class LstmClassifier(transformers.PreTrainedModel):
    """One bidirectional layer, max pooling over the words, and a linear head."""

    config_class = LstmConfig

    def __init__(self, config: LstmConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.vector_size).requires_grad_(False)
        self.lstm = nn.LSTM(config.vector_size, config.hidden_size, batch_first=True, bidirectional=True)
        self.dropout = nn.Dropout(0.3)
        self.classifier = nn.Linear(2 * config.hidden_size, config.num_labels)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Keep torch's own initialisation: the transformers one is too small for a recurrent layer."""

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> SequenceClassifierOutput:
        vectors = self.dropout(self.embed_tokens(input_ids))
        words = nn.utils.rnn.pack_padded_sequence(vectors, attention_mask.sum(1).cpu(), True, enforce_sorted=False)
        states, _ = nn.utils.rnn.pad_packed_sequence(self.lstm(words)[0], True, padding_value=-1.0)
        return SequenceClassifierOutput(logits=self.classifier(self.dropout(states.amax(1))))


def register() -> None:
    transformers.AutoConfig.register(MODEL_TYPE, LstmConfig)
    transformers.AutoModelForSequenceClassification.register(LstmConfig, LstmClassifier)


def read_vectors(path: Path) -> tuple[Any, np.ndarray]:
    """A tokenizer of the file's words, and their vectors. No word comes from the training texts."""
    found: dict[str, np.ndarray] = {}
    width = 0
    with path.open("rb") as lines:
        for number, line in enumerate(islice(lines, MAX_WORDS), 1):
            fields = line.split()
            if not fields or (number == 1 and len(fields) == 2):
                continue
            width = width or len(fields) - 1
            try:
                vector = np.array(fields[1:], np.float32).reshape(width)
                found.setdefault(fields[0].decode("utf-8-sig").lower(), vector)
            except ValueError:
                raise UserError(
                    f"{path}, line {number}: expected a UTF-8 word and {width} numbers. "
                    "--word_vectors takes word2vec's text format, not its binary or a compressed one."
                ) from None
    if not width:
        raise UserError(f"{path} holds no word vectors.")
    vectors = np.stack([np.zeros(width, np.float32)] * len(SPECIAL) + list(found.values()))
    vocabulary = {word: index for index, word in enumerate([*SPECIAL, *found])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, SPECIAL[1]))
    words.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.NFC(), tokenizers.normalizers.Lowercase()]
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token=SPECIAL[0], unk_token=SPECIAL[1])
    # Published vectors differ in scale a hundredfold, and one learning rate must suit them all.
    return tokenizer, vectors / vectors.std() / 2
