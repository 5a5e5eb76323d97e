"""The versions and hashes that every report records, found without importing torch."""

import os
import platform
from importlib import metadata

from specparity.engine.errors import InputError
from specparity.harness.core.case_id import PACKAGE
from specparity.harness.core.checkpoints import files_hash, models_hash
from specparity.harness.core.options import Options
from specparity.harness.selection.changed import git

CODE = ("kernels", "engine", "harness", "suites")


def version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def _commit() -> str:
    """The commit of the project in the working directory, which for a team that installs us is their engine."""
    try:
        return os.environ.get("SPECPARITY_COMMIT") or git("rev-parse", "HEAD").strip()
    except InputError:
        return "unknown"


def provenance(options: Options) -> dict[str, str]:
    return {
        "device": options.device,
        "seed": str(options.seed),
        "commit": _commit(),
        "python": platform.python_version(),
        "platform": platform.platform(),
        **{name: version(name) for name in ("specparity", "torch", "triton")},
        "source_hash": files_hash(PACKAGE, (file for folder in CODE for file in (PACKAGE / folder).rglob("*.py"))),
        "models_hash": models_hash(),
        "goldens_hash": files_hash(PACKAGE, (PACKAGE / "golden" / "snapshots").rglob("*")),
    }
