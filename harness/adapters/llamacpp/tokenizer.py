"""The server's own tokenizer and chat template."""

from specparity.engine.errors import InputError
from specparity.engine.requests import Tokens
from specparity.harness.adapters.calls import Refused
from specparity.harness.adapters.web import Web
from specparity.harness.prompts import Chat


class ServerTokenizer:
    def __init__(self, web: Web) -> None:
        self._web = web
        self._special: dict[int, bool] = {}

    def encode(self, text: str) -> Tokens:
        return self.pieces(text, add_special=True)

    def encode_chat(self, chat: Chat) -> Tokens:
        tools = {"tools": chat.tools} if chat.tools else {}
        try:
            text = self._web.post("/apply-template", {"messages": chat.as_json(), **tools})["prompt"]
        except Refused as error:
            raise InputError(f"the chat template refuses this chat: {str(error).splitlines()[0]}") from error
        return self.encode(text)

    def decode(self, tokens: Tokens) -> str:
        return self._text(tuple(token for token in tokens if not self._is_special(token)))

    def pieces(self, text: str, *, add_special: bool = False, parse_special: bool = True) -> Tokens:
        body = {"content": text, "add_special": add_special, "parse_special": parse_special}
        return tuple(self._web.post("/tokenize", body)["tokens"])

    def _text(self, tokens: Tokens) -> str:
        return str(self._web.post("/detokenize", {"tokens": tokens})["content"])

    def _is_special(self, token: int) -> bool:
        """The server prints special tokens and does not list them, but it reads them back only on request."""
        if token not in self._special:
            text = self._text((token,))
            read_back = token in self.pieces(text)
            self._special[token] = read_back and token not in self.pieces(text, parse_special=False)
        return self._special[token]
