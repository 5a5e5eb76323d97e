"""What this machine offers, found without torch. noxfile.py loads this before anything is installed."""

import os
import subprocess
import sys

MOST_WORKERS = 1024
NO_GPU = "no NVIDIA GPU is visible on this machine"
WORKERS_PER_GPU = 8


def gpus() -> tuple[str, ...]:
    """The visible GPUs, each as a value for CUDA_VISIBLE_DEVICES."""
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        present = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return ()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not present:
        return tuple(present)
    return tuple(name for name in visible.replace(",", " ").split() if name != "-1")


def default_workers(device: str) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, WORKERS_PER_GPU * len(gpus())) if device == "cuda" else cores


def use_one_thread() -> None:
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
