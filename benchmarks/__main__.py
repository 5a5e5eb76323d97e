"""Times each kernel, its fastest peer and the physical limit in one run, and prints a Markdown table."""

import argparse

import torch
import triton

from benchmarks import attention, engine, linear


def main() -> int:
    groups = {"attention": attention.rows, "linear": linear.rows, "engine": engine.rows}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", choices=groups, help="run one group")
    only = parser.parse_args().only
    if not torch.cuda.is_available():
        parser.exit(3, "The benchmarks need a CUDA device.\n")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, triton {triton.__version__}, bfloat16\n")
    print("| Work | Ours, µs | Peer | Peer, µs | Limit, µs | Ours / peer | Ours / limit | Note |")
    print("| --- " * 8 + "|")
    for name in [only] if only else groups:
        for row in groups[name]():
            print(
                f"| {row.work} | {row.ours:.1f} | {row.peer_name} | {row.peer:.1f} | {row.limit:.1f} "
                f"| {row.ours / row.peer:.2f} | {row.ours / row.limit:.2f} | {row.note} |",
                flush=True,
            )
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
