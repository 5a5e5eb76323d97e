"""Find the client that `--engine` names."""

import sys
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from specparity.engine.errors import InputError, insist
from specparity.harness.clients.client import Client

GROUP = "specparity.adapters"
BUILT_IN = {
    "llamacpp": "specparity.harness.clients.llamacpp:LlamaCppClient",
    "mlx": "specparity.harness.clients.mlx.client:MlxClient",
    "openai": "specparity.harness.clients.openai.client:OpenAIClient",
    "sglang": "specparity.harness.clients.sglang.client:SGLangClient",
    "tensorrt": "specparity.harness.clients.tensorrt:TensorRTClient",
    "transformers": "specparity.harness.clients.transformers:TransformersClient",
    "vllm": "specparity.harness.clients.vllm.client:VllmClient",
}


def find_client(name: str) -> type[Client]:
    """A built-in engine, an entry point in the group `specparity.adapters`, or `module:Class`."""
    known = {point.name: point.value for point in entry_points(group=GROUP)} | BUILT_IN
    target = known.get(name, name)
    insist(":" in target, f"unknown engine {name!r}: use {', '.join(sorted(known))} or module:Class")
    if name not in known and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # last, so that a file there hides no installed package
    try:
        found = EntryPoint(name, target, GROUP).load()
    except Exception as error:  # importing a user's module can raise anything
        raise InputError(f"the client {target} cannot be loaded: {type(error).__name__}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Client)):
        raise InputError(f"{target} is not a subclass of specparity.harness.Client")
    insist(not found.__abstractmethods__, f"{target} lacks {', '.join(sorted(found.__abstractmethods__))}")
    return found
