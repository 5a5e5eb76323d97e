"""Everything that the rigs install, download or make. Each thing is made once and kept in one folder."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from rigs import gguf_files

TARGET = "HuggingFaceTB/SmolLM2-135M"
DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_CPP = "llama.cpp ==9222 cpu*"
MLX = "0.32.5"
RATTLER = "0.28.0"
DEFAULT_FOLDER = Path(__file__).resolve().parents[1] / ".nox" / "rigs"


class Kit:
    def __init__(self, folder: Path, threads: int) -> None:
        self.folder, self.threads = folder.absolute(), threads
        self.folder.mkdir(parents=True, exist_ok=True)

    def llama_server(self, model: Path, flags: str = "") -> str:
        """The command for a server on loopback."""
        common = f"--host 127.0.0.1 --port {{port}} --offline --no-webui -np 4 -c 2048 --poll 0 -t {self.threads}"
        return f"{shlex.quote(self._llama_binary())} -m {shlex.quote(str(model))} {common} {flags}"

    def gguf(self, name: str, precision: str, edit: gguf_files.Edit | None = None) -> Path:
        stem = "-".join([Path(name).name, precision, *([edit.__name__] if edit else [])])
        return self.made(f"{stem}.gguf", lambda path: gguf_files.write_model(checkpoint(name), path, precision, edit))

    def lora(self, seed: int) -> Path:
        return self.made(f"lora-{seed}.gguf", lambda path: gguf_files.write_lora(checkpoint(TARGET), path, seed))

    def transformers(self, version: str) -> Path:
        """A folder for PYTHONPATH with that release and what it needs, apart from torch."""
        return self._from_pypi("transformers", version)

    def mlx_lm(self, version: str) -> Path:
        """The same for mlx-lm, which needs no torch."""
        return self._from_pypi("mlx-lm", version, f"mlx{'[cpu]' if sys.platform == 'linux' else ''}=={MLX}")

    def _from_pypi(self, name: str, version: str, *others: str) -> Path:
        install = (sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", f"{name}=={version}")
        return self.made(f"{name}-{version}", lambda path: run(*install, *others, "--no-compile", "--target", path))

    def _llama_binary(self) -> str:
        if own := os.environ.get("LLAMA_SERVER"):
            return own
        prefix = self.folder / "llamacpp"
        # A conda prefix cannot be moved, so a mark says that it is whole.
        if not (mark := prefix / "installed").exists():
            self._from_conda_forge(prefix, LLAMA_CPP)
            mark.touch()
        return str(prefix / "bin" / "llama-server")

    def _from_conda_forge(self, prefix: Path, spec: str) -> None:
        shutil.rmtree(prefix, ignore_errors=True)
        if installer := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None):
            only_conda_forge = ("--override-channels", "--channel=conda-forge")
            run(installer, "create", "--yes", "--quiet", f"--prefix={prefix}", *only_conda_forge, spec)
        else:
            script, library = Path(__file__).with_name("conda_forge.py"), self._from_pypi("py-rattler", RATTLER)
            run(sys.executable, "-P", script, prefix, spec, env={"PYTHONPATH": str(library)})

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        """Under another name until it is whole, so that an interrupted run leaves nothing to be trusted."""
        path, partial = self.folder / name, self.folder / f"{name}.partial"
        if not path.exists():
            shutil.rmtree(partial, ignore_errors=True)
            make(partial)
            partial.rename(path)
        return path


def write_config(path: Path, baseline: str | None, candidate: str, extra: str = "") -> Path:
    sides = {"baseline": baseline, "candidate": candidate}
    tables = [f"[{side}]\ncommand = {json.dumps(command)}" for side, command in sides.items() if command]
    path.write_text("\n".join(['engine = "llamacpp"', extra, *tables]) + "\n", encoding="utf-8")
    return path


def checkpoint(name: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def run(*command: str | Path, env: Mapping[str, str] | None = None, cwd: Path | None = None) -> str:
    """What the command printed."""
    words, variables = list(map(str, command)), {**os.environ, **(env or {})}
    done = subprocess.run(words, env=variables, cwd=cwd, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"rigs: {shlex.join(words)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout
