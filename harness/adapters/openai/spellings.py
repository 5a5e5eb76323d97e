"""Token ids for a server that returns ids but lists its top logprobs by text, as TensorRT-LLM does."""

import json
import re
from collections import Counter
from pathlib import Path

_TIDIED_SPACE = re.compile(r" (?=[.?!,]|n't|'(m|s|ve|re))")
"""What transformers drops when it decodes with `clean_up_tokenization_spaces`."""


class Spellings:
    def __init__(self, folder: Path) -> None:
        from tokenizers import Tokenizer

        tokenizer, config = Tokenizer.from_file(str(folder / "tokenizer.json")), folder / "tokenizer_config.json"
        self._tidies = config.is_file() and json.loads(config.read_bytes()).get("clean_up_tokenization_spaces")
        every = [[token] for token in range(tokenizer.get_vocab_size())]
        texts = [self._tidied(text) for text in tokenizer.decode_batch(every, skip_special_tokens=False)]
        counts = Counter(texts)
        self._ids = {text: token for token, text in enumerate(texts) if counts[text] == 1}
        self.ambiguous = frozenset(token for token, text in enumerate(texts) if counts[text] > 1)
        """Tokens that share their text with another, such as pieces of characters. A list cannot name them."""

    def token(self, text: str) -> int | None:
        return self._ids.get(self._tidied(text))

    def _tidied(self, text: str) -> str:
        return _TIDIED_SPACE.sub("", text) if self._tidies else text
