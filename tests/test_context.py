"""A post that is too long with its context loses context, and not its own text."""

import numpy as np
import pytest
import tokenizers
import transformers

from polarkit.data.posts import Posts
from polarkit.models.neural.tokens import Encoder

WORDS = [f"{first}{second}" for first in "abc" for second in "defghijklmnopqrstuvwxyz"]


@pytest.mark.parametrize("special", [0, 2])
@pytest.mark.parametrize("seed", range(5))
def test_the_tokens_are_a_window_of_the_whole_that_holds_the_text(special, seed):
    # As in byte-level vocabularies, a word after a space is another token.
    vocabulary = {word: n for n, word in enumerate(["<s>", "</s>", "?", "a", *WORDS, *(f"Ġ{word}" for word in WORDS)])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    if special:
        words.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?", model_max_length=16)
    encoder, random, room = Encoder(tokenizer, "context"), np.random.default_rng(seed), 16 - special
    for _ in range(40):
        before, text, after = random.choice([0, 2, 20]), random.integers(1, 20), random.choice([0, 3, 20])
        pieces = np.split(random.permutation(WORDS)[: before + text + after], [before, before + text])
        cells = [np.array([" ".join(piece)], object) for piece in pieces]
        posts = Posts(cells[1], cells[1], cells[1], np.zeros((1, 1)), before=cells[0], after=cells[2])
        ids = encoder.encode(posts).ids.tolist()
        if special:
            assert (ids.pop(0), ids.pop()) == (0, 1)
        whole = [vocabulary[f"Ġ{word}" if n else word] for n, word in enumerate(np.concatenate(pieces))]
        start = whole.index(ids[0])
        assert ids == whole[start : start + room]
        assert len(ids) == min(room, len(whole))
        assert start <= before <= start + len(ids) - min(text, room)
