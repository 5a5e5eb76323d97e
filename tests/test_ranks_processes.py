"""Ranks that die or hang, and what they leave behind. They misbehave through the kernels at the top of this file."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch.distributed as dist

from specparity.engine.requests import Request
from specparity.engine.scenario import Scenario
from specparity.engine.settings import Settings
from specparity.harness.core.verdicts import EngineError
from specparity.harness.drivers.reference.ranks import RanksDriver
from specparity.kernels.torch_backend import TORCH

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

BRIEF = Scenario.together(Request("r", (5, 6, 7, 8), 3))
LOOPBACK = ("0100007F", "00000000000000000000000001000000")
LISTENING = "0A"


def works(*args):
    TORCH.attention(*args)


def dies(*args):
    if dist.get_rank() == 1:
        print("last words", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    TORCH.attention(*args)


def hangs(*args):
    if dist.get_rank() == 1:
        if "RANK_HANGS" in os.environ:
            Path(os.environ["RANK_HANGS"]).touch()
        time.sleep(600)
    TORCH.attention(*args)


def tells_its_addresses(*args):
    raise RuntimeError(f"listening on {' '.join(listening(os.getpid()))}.")


def listening(pid):
    descriptors = {os.path.realpath(link).rpartition("/")[2] for link in Path(f"/proc/{pid}/fd").iterdir()}
    sockets = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return [row[1].partition(":")[0] for row in sockets if row[3] == LISTENING and f"socket:[{row[9]}]" in descriptors]


def with_kernel(name):
    return Settings(tp=2, attention=f"{__name__}:{name}")


@pytest.fixture
def adapter():
    adapter = RanksDriver()
    yield adapter
    adapter.close()


def test_a_killed_rank_costs_one_run(adapter):
    with pytest.raises(EngineError, match=r"(?s)the engine crashed.*signal 9 \(rank 1\).*last words"):
        adapter.run(with_kernel("dies"), BRIEF)
    assert len(adapter.run(with_kernel("works"), BRIEF).outputs["r"].tokens) == 3


def test_a_hung_rank_is_named_and_ended(adapter):
    adapter.run(with_kernel("works"), BRIEF)
    processes, adapter.timeout = adapter.pool.processes, 20
    with pytest.raises(EngineError, match=r"(?s)the engine hung.*\(rank 1\).* in hangs"):
        adapter.run(with_kernel("hangs"), BRIEF)
    assert not any(process.is_alive() for process in processes)


def test_ranks_listen_on_loopback_and_only_during_a_run(adapter):
    with pytest.raises(EngineError) as error:
        adapter.run(with_kernel("tells_its_addresses"), BRIEF)
    addresses = str(error.value).partition("listening on ")[2].partition(".")[0].split()
    assert addresses and set(addresses) <= set(LOOPBACK)
    assert [listening(process.pid) for process in adapter.pool.processes] == [[], []]


def living(group):
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, its_group = stat.read_text().rpartition(")")[2].split()[:3]
            if int(its_group) == group and state != "Z":
                yield stat.parent.name


def interruptible():
    """A shell that runs us in the background passes on that SIGINT is ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def eventually(condition):
    deadline = time.monotonic() + 240
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGKILL)])
def test_no_process_outlives_the_harness(tmp_path, send, number):
    case = (
        "test_ranks_share_unseeded_draws",
        f"--attention={Path(__file__).stem}:hangs",
        "--workers=0",
        "--timeout=3600",
    )
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = {**os.environ, "PYTHONPATH": paths, "RANK_HANGS": str(tmp_path / "hung")}
    command = [sys.executable, "-m", "specparity.harness.cli", "run", *case]
    harness = subprocess.Popen(command, cwd=tmp_path, env=environment, process_group=0, preexec_fn=interruptible)
    try:
        assert eventually(lambda: (tmp_path / "hung").exists() or harness.poll() is not None)
        assert len(list(living(harness.pid))) > 2
        send(harness.pid, number)
        assert eventually(lambda: not any(living(harness.pid)))
    finally:
        with suppress(ProcessLookupError):
            os.killpg(harness.pid, signal.SIGKILL)
        harness.wait()
