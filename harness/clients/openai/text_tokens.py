"""Token ids for servers that show text in their place, in their outputs or in their top logprobs."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from specparity.engine.errors import InputError
from specparity.engine.requests import Tokens
from specparity.harness.prompts import Chat

END = 0
"""The id that stands for whichever token ends an output."""
_WORD = re.compile(r" ?[A-Za-z]+|.", re.DOTALL)
_END_MARK = re.compile(r"|</s>|<eos>|<end_of_turn>|<\|(endoftext|end_of_text|im_end|eot_id|end)\|>")
_TIDIED_SPACE = re.compile(r" (?=[.?!,]|n't|'(m|s|ve|re))")
"""What transformers drops when it decodes with `clean_up_tokenization_spaces`."""


class Pieces:
    """A stand-in tokenizer for a server that shows no ids: it numbers pieces of text."""

    def __init__(self, texts: dict[int, str]) -> None:
        self._texts = texts

    def number(self, piece: str) -> int:
        """A piece's id. It is a hash, so that the baseline and the candidate get the same one."""
        number = int.from_bytes(hashlib.blake2b(piece.encode(errors="replace"), digest_size=6).digest()) + 1
        self._texts[number] = piece
        return number

    def listed(self, piece: str) -> int:
        """The number of a token that the server lists with its logprobs."""
        return END if _END_MARK.fullmatch(piece) else self.number(piece)

    def encode(self, text: str) -> Tokens:
        return self._numbers(_WORD.findall(text))

    def encode_chat(self, chat: Chat) -> Tokens:
        raise InputError("a chat needs the model's template; pass --model with a server that returns token ids")

    def decode(self, tokens: Tokens) -> str:
        return "".join(self._texts.get(token, "") for token in tokens)

    def split(self, text: str, count: int) -> Tokens:
        """Exactly `count` pieces, for a server that only says how many tokens the text took."""
        words = _WORD.findall(text)
        pieces = [*words[: count - 1], "".join(words[count - 1 :])] if count else []
        return self._numbers(pieces + [""] * (count - len(pieces)))

    def _numbers(self, pieces: Iterable[str]) -> Tokens:
        return tuple(map(self.number, pieces))


class Spellings:
    """Token ids by their text, for a server that lists its top logprobs as text."""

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
