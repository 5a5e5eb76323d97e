"""The tokenizer and chat template of a Hugging Face folder, without transformers."""

import json
from datetime import date
from pathlib import Path
from typing import Any, NoReturn

from specparity.engine.errors import InputError, insist
from specparity.engine.requests import Tokens
from specparity.harness.prompts.records import Chat

# Some templates print today's date. A fixed one keeps a prompt's tokens the same from day to day.
_TEMPLATE_DATE = date(2025, 1, 1)


class FolderTokenizer:
    def __init__(self, folder: Path) -> None:
        from tokenizers import Tokenizer

        file = folder / "tokenizer.json"
        insist(file.is_file(), f"{folder} has no tokenizer.json")
        try:
            self._tokenizer = Tokenizer.from_file(str(file))
            self._config = _optional_json(folder / "tokenizer_config.json")
            self._generation = _optional_json(folder / "generation_config.json")
            self._special = {
                name: value["content"] if isinstance(value, dict) else value
                for name, value in self._config.items()
                if name.endswith("_token") and isinstance(value, str | dict)
            }
        except Exception as error:  # tokenizers raises plain Exception
            raise InputError(f"{folder}: the tokenizer is damaged: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._folder = folder

    @property
    def eos_tokens(self) -> Tokens:
        """Those of generation_config.json, then the tokenizer's own."""
        listed = self._generation.get("eos_token_id")
        own = self._tokenizer.token_to_id(self._special.get("eos_token", ""))
        found = [*(listed if isinstance(listed, list) else [listed]), own]
        return tuple(dict.fromkeys(token for token in found if token is not None))

    @property
    def chat_template(self) -> str | None:
        file = self._folder / "chat_template.jinja"
        template = file.read_text(encoding="utf-8") if file.is_file() else self._config.get("chat_template")
        if isinstance(template, list):
            template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
        return template or None

    def encode(self, text: str) -> Tokens:
        return tuple(self._tokenizer.encode(text).ids)

    def encode_chat(self, chat: Chat) -> Tokens:
        template = self.chat_template
        if template is None:
            raise InputError("the model has no chat template, so give text or token ids")
        return tuple(self._tokenizer.encode(_render(template, chat, self._special), add_special_tokens=False).ids)

    def decode(self, tokens: Tokens) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))


def _optional_json(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}


def _render(template: str, chat: Chat, special: dict[str, str]) -> str:
    from jinja2 import TemplateError, nodes
    from jinja2.ext import Extension
    from jinja2.parser import Parser
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """`{% generation %}` marks the answers for training, and prints its body."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Parser) -> list[nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", Generation]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals.update(raise_exception=refuse, strftime_now=_TEMPLATE_DATE.strftime)
    try:
        return environment.from_string(template).render(messages=chat.as_json(), add_generation_prompt=True, **special)
    except (TemplateError, TypeError) as error:
        raise InputError(f"the model's chat template refuses this chat: {' '.join(str(error).split())}") from error
