"""What `explore` and `replay` share: an open engine, and a trial's outcome as a case."""

import os
import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from specparity.harness.checks.subject import Subject
from specparity.harness.core import hardware
from specparity.harness.core.options import Options
from specparity.harness.judging.open import open_subject
from specparity.harness.judging.trial import replay_command
from specparity.harness.plugin import outcomes
from specparity.harness.reports.records import Case


@contextmanager
def opened(options: Options) -> Iterator[Subject]:
    if not (options.model or options.outside) and "OMP_NUM_THREADS" not in os.environ:
        hardware.use_one_thread()
    with closing(open_subject(options)) as subject:
        yield subject


def has_device(device: str) -> bool:
    import torch

    return device == "cpu" or torch.cuda.is_available()


def replay_id(path: Path) -> str:
    return f"replay::{path.as_posix()}"


def failed(path: Path, error: Exception, options: Options) -> Case:
    case = outcomes.from_error(replay_id(path), error, "".join(traceback.format_exception(error)))
    return replace(case, command=replay_command(path, options))
