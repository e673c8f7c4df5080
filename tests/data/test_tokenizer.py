"""A prompt becomes tokens, with whichever release of tokenizers is installed."""

import json
from pathlib import Path

import pytest

from layerdiff.data.tokenizer import Tokenizer
from tests.support import tokenizer

PADDING = {"strategy": {"Fixed": 8}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "w0"}
TRUNCATION = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}


@pytest.mark.parametrize("settings", [{}, {"padding": PADDING}, {"truncation": TRUNCATION}])
def test_a_prompt_is_neither_padded_nor_cut(settings):
    file = Path(tokenizer(), "tokenizer.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    words = Tokenizer(file)
    assert words.encode("w5 w9 w33") == [5, 9, 33]
    assert words.decode([5, 9]) == "w5 w9"
