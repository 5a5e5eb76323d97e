"""What this machine offers, found without torch. noxfile.py loads this before anything is installed."""

import os
import subprocess
import sys

MOST_WORKERS = 1024
NO_GPU = "no NVIDIA GPU is visible on this machine"
WORKERS_PER_GPU = 8
_LARGE_GPU_MIB = 64_000
"""A worker takes about 1 GB of a GPU, and 2 GB with ranks in processes. One of this size gets twice as many workers."""


def _ask_each_gpu(field: str) -> list[str]:
    try:
        query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []


def gpus() -> tuple[str, ...]:
    """The visible GPUs, each as a value for CUDA_VISIBLE_DEVICES."""
    present = _ask_each_gpu("uuid")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not present:
        return tuple(present)
    return tuple(name for name in visible.replace(",", " ").split() if name != "-1")


def default_workers(device: str) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if device != "cuda":
        return cores
    large = all(size.isdigit() and int(size) >= _LARGE_GPU_MIB for size in _ask_each_gpu("memory.total"))
    return min(cores, WORKERS_PER_GPU * (2 if large else 1) * len(gpus()))


def use_one_thread() -> None:
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
