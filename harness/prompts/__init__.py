"""Text prompts: the built-in ones, a user's file, and their way to token ids."""

from specparity.harness.prompts.builtin import BUILTIN
from specparity.harness.prompts.files import read_prompts
from specparity.harness.prompts.groups import text_prompts
from specparity.harness.prompts.records import Chat, Message, Prompt, Tokenizer
from specparity.harness.prompts.tokenizer import FolderTokenizer

__all__ = ["BUILTIN", "Chat", "FolderTokenizer", "Message", "Prompt", "Tokenizer", "read_prompts", "text_prompts"]
