"""The tokenizer and chat template of a Hugging Face folder. Only one without a tokenizer.json needs transformers."""

import json
from datetime import date
from pathlib import Path
from typing import Any, NoReturn

from specparity.engine.errors import InputError, insist
from specparity.engine.requests import Tokens
from specparity.harness.prompts.records import Chat

# Some templates print today's date. A fixed one keeps a prompt's tokens the same from day to day.
_TEMPLATE_DATE = date(2025, 1, 1)
_OLDER_FILES = ("tokenizer.model", "vocab.json", "tekken.json")
TOKENIZER_FILES = (
    *("tokenizer.json", *_OLDER_FILES, "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("config.json", "tokenizer_config.json", "generation_config.json"),
    *("chat_template.jinja", "additional_chat_templates/tool_use.jinja"),
)
"""All that is read of a folder, and so all that needs to be downloaded."""


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer.json", *_OLDER_FILES))


class FolderTokenizer:
    def __init__(self, folder: Path) -> None:
        from tokenizers import Tokenizer

        file = folder / "tokenizer.json"
        insist(has_tokenizer(folder), f"{folder} has no tokenizer.json, nor {' or '.join(_OLDER_FILES)}")
        converted = None if file.is_file() else _converted(folder)
        try:
            self._tokenizer = Tokenizer.from_file(str(file)) if converted is None else converted.backend_tokenizer
            self._config = _optional_json(folder / "tokenizer_config.json")
            self._generation = _optional_json(folder / "generation_config.json")
            self._special = {
                name: value["content"] if isinstance(value, dict) else value
                for name, value in (self._config if converted is None else converted.special_tokens_map).items()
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
        return self._template("default", "chat_template.jinja")

    def _template(self, name: str, file_name: str) -> str | None:
        if (file := self._folder / file_name).is_file():
            return file.read_text(encoding="utf-8") or None
        stored = self._config.get("chat_template")
        named = (
            {entry["name"]: entry["template"] for entry in stored} if isinstance(stored, list) else {"default": stored}
        )
        return named.get(name) or None

    def encode(self, text: str) -> Tokens:
        return tuple(self._tokenizer.encode(text).ids)

    def encode_chat(self, chat: Chat) -> Tokens:
        for_tools = self._template("tool_use", "additional_chat_templates/tool_use.jinja") if chat.tools else None
        template = for_tools or self.chat_template
        if template is None:
            raise InputError("the model has no chat template, so give text or token ids")
        return tuple(self._tokenizer.encode(_render(template, chat, self._special), add_special_tokens=False).ids)

    def decode(self, tokens: Tokens) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))


def _converted(folder: Path) -> Any:
    """A fast tokenizer that transformers makes from the older formats. It runs no code from the folder."""
    try:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        insist(tokenizer.is_fast, f"{type(tokenizer).__name__} has no such form")
    except Exception as error:  # the errors of transformers share no base
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{folder} has no tokenizer.json, and transformers could not make one: {cause}") from error
    return tokenizer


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
        given = {"messages": chat.as_json(), "tools": list(chat.tools) or None, "add_generation_prompt": True}
        return environment.from_string(template).render(**given, **special)
    except (TemplateError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the model's chat template refuses this chat: {' '.join(str(error).split())}") from error
