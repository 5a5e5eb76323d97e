"""Each engine in an environment of its own, from its makers' package. No installed file is edited."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rigs.kit import run

# The wheel's own requirements include kernels that need CUDA. These are the ones that the server imports.
_SGLANG_NEEDS = """
    torch==2.14.1 torchvision==0.29.1 triton==3.8.0 transformers==5.19.0 apache-tvm-ffi==0.1.11
    compressed-tensors==0.18.0 openai==2.8.0 openai-harmony==0.0.4 xgrammar==0.2.7 llguidance<2
    aiohttp anthropic dill distro einops fastapi gguf interegular ipython jsonschema msgspec ninja numba numpy
    nvidia-ml-py orjson packaging partial-json-parser pillow prometheus-client psutil pybase64 pydantic
    python-multipart pyzmq regex requests scipy sentencepiece setproctitle soundfile tiktoken tqdm uvicorn uvloop
    watchfiles xxhash zstandard blake3 meteorjson>=3.13.0,<4
"""
_VLLM_NEEDS = "torch==2.13.0 triton==3.9.0 numba==0.65.0 setuptools==78.1.1 setuptools-scm setuptools-rust wheel"
_VLLM_SOURCES = """
    cpu_attn sgl-kernels/fla cpu_fused_moe utils spec_decode_utils cpu_isa mamba_cpu sampling_kernels
    fp8_quant torch_bindings activation layernorm mla_decode pos_encoding dynamic_4bit_int_moe_cpu topk_topp_exact
"""
_VLLM_FLAGS = """
    -std=gnu++20 -O1 -DNDEBUG -w -fPIC -fopenmp -mf16c -mavx2 -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED
    -DTORCH_EXTENSION_NAME=_C_AVX2 -DPy_LIMITED_API=3
"""


def site_packages(venv: Path) -> Path:
    return next(venv.glob("lib/python3*/site-packages"))


def install_sglang(version: str, venv: Path, jobs: int) -> None:
    pip = _new_environment(venv)
    run(*pip, "install", "--no-compile", *_SGLANG_NEEDS.split())
    run(*pip, "install", "--no-compile", "--no-deps", f"sglang=={version}")


def install_vllm(version: str, venv: Path, jobs: int) -> None:
    """From source. Its stock CPU build downloads oneDNN and triton-cpu, so only one extension is compiled."""
    if shutil.which("g++") is None:
        sys.exit("rigs: vLLM's CPU kernels need g++")
    pip = _new_environment(venv)
    run(*pip, "install", "--no-compile", *_VLLM_NEEDS.split())
    source = _vllm_source(version, pip, venv / "unpacked")
    run(*pip, "install", "--no-compile", "-r", source / "requirements" / "common.txt", *_VLLM_NEEDS.split())
    # With cargo off the PATH, the optional Rust parts are left out.
    env = {"PATH": f"{venv / 'bin'}:/usr/bin:/bin", "VLLM_TARGET_DEVICE": "empty"}
    run(*pip, "install", "--no-compile", "--no-deps", "--no-build-isolation", source, env=env)
    _compile_kernels(venv, source / "csrc", jobs)
    shutil.rmtree(venv / "unpacked")


def _new_environment(venv: Path) -> tuple[str, ...]:
    """Its pip. Only `python -m` is used, as scripts do not survive the folder's renaming."""
    run(sys.executable, "-m", "venv", venv)
    pip = (str(venv / "bin" / "python"), "-m", "pip", "--quiet")
    run(*pip, "install", "--upgrade", "pip")
    return pip


def _vllm_source(version: str, pip: tuple[str, ...], folder: Path) -> Path:
    """pip cannot read the package's metadata yet and fails, but leaves it unpacked."""
    folder.mkdir()
    flags = ("--no-deps", "--no-binary=vllm", "--no-build-isolation", "--no-clean", f"--dest={folder}")
    env = os.environ | {"TMPDIR": str(folder)}
    done = subprocess.run([*pip, "download", *flags, f"vllm=={version}"], env=env, capture_output=True, check=False)
    setup = next(folder.glob("*/vllm_*/setup.py"), None)
    if setup is None:
        sys.exit(f"rigs: vLLM's source did not come:\n{done.stderr.decode(errors='replace')}")
    return setup.parent


def _compile_kernels(venv: Path, csrc: Path, jobs: int) -> None:
    python, site, cpu = venv / "bin" / "python", site_packages(venv), csrc / "cpu"
    run(python, "generate_cpu_attn_dispatch.py", cwd=cpu)
    # Without the oneDNN bindings, vLLM uses torch's own linear layers.
    bindings, avx512 = cpu / "torch_bindings.cpp", "\n#if defined(__AVX512F__) ||"
    bindings.write_text(bindings.read_text().replace(f"{avx512} defined(__AVX2__) ||  ", f"{avx512} "))
    headers = run(python, "-c", "import sysconfig; print(sysconfig.get_path('include'))").strip()
    includes = (headers, site / "torch/include", site / "torch/include/torch/csrc/api/include")
    compiler = ("g++", *_VLLM_FLAGS.split(), f"-I{csrc}", *(f"-isystem{folder}" for folder in includes))
    shared = cpu / "precompiled.h"
    shared.write_text("#include <torch/all.h>\n")
    run(*compiler, "-x", "c++-header", shared)

    def compiled(name: str) -> Path:
        run(*compiler, "-include", shared, "-c", cpu / f"{name}.cpp", "-o", cpu / f"{name}.o")
        return cpu / f"{name}.o"

    in_this_release = [name for name in _VLLM_SOURCES.split() if (cpu / f"{name}.cpp").exists()]
    with ThreadPoolExecutor(jobs) as pool:
        objects = list(pool.map(compiled, in_this_release))
    libraries = (f"-L{site / 'torch/lib'}", "-ltorch", "-ltorch_cpu", "-lc10")
    run("g++", "-shared", "-fopenmp", *objects, *libraries, "-o", site / "vllm" / "_C_AVX2.abi3.so")
