"""What each engine needs on a CPU, and a command under its usual name that brings all of it."""

import hashlib
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from rigs.cpu import installs
from rigs.cpu.overlays import Edit, write_overlay
from rigs.kit import Kit


@dataclass(frozen=True)
class Engine:
    name: str
    version: str
    install: Callable[[str, Path, int], None]
    edits: tuple[Edit, ...]
    variables: str
    """Shell assignments."""
    module: str
    """With its subcommand, if it has one."""
    flags: str
    """They come first, so that the caller's win."""


_INTERPRETER = "triton/runtime/interpreter.py"
_PATCH_ONCE = """

_patch_lang_once, _patched = _patch_lang, set()


def _patch_lang(fn):
    if fn.__module__ not in _patched:
        _patched.add(fn.__module__)
        _patch_lang_once(fn)
    return _LangPatchScope()
"""
_CACHE_TYPES = """

_find_np_dtype, _np_dtypes = _get_np_dtype, {}


def _get_np_dtype(tt_dtype):
    if tt_dtype.name not in _np_dtypes:
        _np_dtypes[tt_dtype.name] = _find_np_dtype(tt_dtype)
    return _np_dtypes[tt_dtype.name]
"""
_CACHE_SHAPES = """
import functools


@functools.cache
def _facts(*sizes):
    shape, numel = tuple(_unwrap_shape(sizes)), validate_block_shape(sizes)
    return shape, numel, str(shape), (tuple([constexpr(size) for size in sizes]), constexpr(numel))


def _block_type_init(self, element_ty, shape):
    sizes = [_unwrap_if_constexpr(size) for size in getattr(shape, "values", shape)]
    self.shape, self.numel, text, self._for_tensors = _facts(*sizes)
    self.element_ty, self.name = element_ty, f"<{text}, {element_ty}>"


def _tensor_init(self, handle, type):
    self.handle, self.type, self.dtype = handle, type, type.scalar
    self.shape, self.numel = type._for_tensors if type.is_block() else _facts()[3]


block_type.__init__, tensor.__init__ = _block_type_init, _tensor_init
"""
_LATE_MATHS = """
# The interpreter replaces these functions after this module has taken its aliases for them.
exp, exp2, log, log2 = (lambda x, name=name: getattr(tl, name)(x) for name in ("exp", "exp2", "log", "log2"))
"""
_NO_DEVICE = """
import contextlib, types, torch

# Some families wait for the GPU after sharing their embedding with a head, or select a device for their kernels.
torch.cuda.synchronize = lambda *_: None
torch.cpu.device = contextlib.nullcontext
torch.cuda.get_device_properties = lambda *_: types.SimpleNamespace(multi_processor_count=1)
"""
_BROADCAST = "        # make_shape_compatible(block, scalar)\n"
_TRITON = (
    # A scalar bool becomes an integer when it is broadcast, which crashes vLLM's n-gram drafter.
    Edit(_INTERPRETER, "arg.data, dtype=_get_np_dtype(arg.dtype))", "arg.data, dtype=arg.data.dtype)"),
    # Tuning needs a device, so a kernel keeps its first configuration.
    Edit("triton/runtime/autotuner.py", "self.configs = configs\n", "self.configs = configs[:1]\n"),
    # The rest are for speed alone.
    Edit(_INTERPRETER, "sanitize_overflow: bool = True", "sanitize_overflow: bool = False"),
    Edit(_INTERPRETER, "", _PATCH_ONCE + _CACHE_TYPES),
    Edit("triton/language/core.py", "", _CACHE_SHAPES),
    Edit(
        "triton/language/semantic.py", _BROADCAST, "        if lhs.shape is rhs.shape:\n            return lhs, rhs\n"
    ),
)
_COMMON = """
    GLOO_SOCKET_IFNAME=lo DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_OFFLINE=1
    CUDA_VISIBLE_DEVICES= TRITON_INTERPRET=1 OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE=
"""

SGLANG = Engine(
    "sglang",
    "0.5.23",
    installs.install_sglang,
    edits=(
        *_TRITON,
        # SGLang imports this name on a CPU, and never calls it.
        Edit("vllm/__init__.py", "", ""),
        Edit("vllm/_custom_ops.py", "", "rotary_embedding = None\n"),
        # Two device switches: use its own Triton kernels, and leave overlap to the flag on a CPU too.
        *(
            Edit(f"sglang/kernels/ops/speculative/{name}.py", "_is_xpu = is_xpu()", "_is_xpu = True")
            for name in ("cache_locs", "reconstruct_tree", "spec_tree")
        ),
        Edit(
            "sglang/srt/arg_groups/speculative_hook.py",
            'if cfg.device != "cpu" or cfg.disable_o',
            "if True or cfg.disable_o",
        ),
        # Its two child processes would each import everything again, which is most of a start.
        Edit("sglang/srt/entrypoints/engine.py", 'set_start_method("spawn"', 'set_start_method("fork"'),
        Edit("sglang/srt/speculative/base_spec_worker.py", "", _NO_DEVICE),
        Edit("sglang/kernels/ops/attention/fla/op.py", "", _LATE_MATHS),
        # The kernels that move recurrent states refuse a CPU, although the interpreter runs them.
        Edit("sglang/kernels/ops/mamba/mamba_state_scatter_triton.py", "not (dst.is_cuda or dst.is_xpu) or ", "", 2),
        # Memory cannot be pinned without a GPU.
        Edit("sglang/srt/lora/layers.py", "pin_memory=True", "pin_memory=False", 5),
        Edit("sglang/srt/lora/layers.py", ".pin_memory()", ""),
        Edit("sglang/srt/lora/backend/torch_backend.py", "pin_memory=True", "pin_memory=False", 3),
        Edit("sglang/srt/lora/backend/torch_backend.py", ".pin_memory()", "", 4),
    ),
    variables="""
        SGLANG_HOST_IP=127.0.0.1 TORCHDYNAMO_DISABLE=1
        SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE="file://$(mktemp -u "$here/rendezvous.XXXXXX")"
    """,
    module="sglang.launch_server",
    flags="""
        --host 127.0.0.1 --device cpu --attention-backend triton --dtype float32
        --grammar-backend none --skip-server-warmup
        --cuda-graph-backend-decode disabled --sleep-on-idle --mem-fraction-static 0.8
        --triton-attention-num-kv-splits 1 --lora-backend torch_native
    """,
)
_BF16_NEXT = ":\n                if torch.cpu._is_avx512_bf16"
_VLLM = Engine(
    "vllm",
    "0.35.0",
    installs.install_vllm,
    edits=(
        *_TRITON,
        # Only the AVX2 kernels are built.
        Edit("vllm/platforms/cpu.py", f"torch.cpu._is_avx512_supported(){_BF16_NEXT}", f"False{_BF16_NEXT}"),
        # Qwen3.5's text model imports these for images, and they need torchvision.
        *(
            Edit(
                f"vllm/model_executor/models/{model}.py",
                f"from transformers.models.{module} import {rest}",
                "_ = " + kept,
            )
            for model, module, rest, kept in (
                ("qwen2_vl", "qwen2_vl.image_processing_qwen2_vl", "smart_resize", "None"),
                ("qwen3_vl", "qwen2_vl.image_processing_qwen2_vl", "(\n    smart_resize as image_smart_resize,", "("),
                ("qwen3_vl", "qwen3_vl.video_processing_qwen3_vl", "(\n    smart_resize as video_smart_resize,", "("),
            )
        ),
        Edit("vllm/third_party/flash_linear_attention/ops/op.py", "", _LATE_MATHS),
        # The interpreter's loop variable is a plain int.
        Edit(
            "vllm/third_party/flash_linear_attention/ops/chunk_delta_h.py",
            "in range(NT):",
            "in map(_as_tensor, range(NT)):",
        ),
        Edit(
            "vllm/third_party/flash_linear_attention/ops/chunk_delta_h.py",
            "",
            "_as_tensor = lambda n: tl.full((), n, tl.int32)\n",
        ),
        # Its child process would import everything again.
        Edit("vllm/platforms/cpu.py", '_METHOD"] = "spawn"', '_METHOD"] = "fork"'),
    ),
    variables="""
        VLLM_HOST_IP=127.0.0.1 VLLM_LOOPBACK_IP=127.0.0.1 VLLM_NO_USAGE_STATS=1 VLLM_SERVER_DEV_MODE=1
        VLLM_TARGET_DEVICE=cpu VLLM_ENABLE_V1_MULTIPROCESSING=0 VLLM_CPU_OMP_THREADS_BIND=nobind
        VLLM_CACHE_ROOT="$here/../vllm-cache"
    """,
    module="vllm.entrypoints.cli.main serve",
    flags="""
        --host 127.0.0.1 --dtype float32 --enforce-eager
        --max-num-batched-tokens 1024 --gpu-memory-utilization 0.25
        --kernel-config '{"enable_jit_warmup":false}'
    """,
)


def _vllm(version: str, condition: str, kernel: str, *edits: Edit) -> Engine:
    """The interpreter cannot run vLLM's kernel for top-k and top-p, and it has them in torch too."""
    then = f":\n        return {kernel}("
    in_torch = Edit("vllm/v1/sample/ops/topk_topp_sampler.py", condition + then, "False" + then)
    return replace(_VLLM, version=version, edits=(*_VLLM.edits, in_torch, *edits))


# This release's kernels that move recurrent states refuse a CPU, although the interpreter runs them.
_MOVE_STATES = (
    Edit(f"vllm/model_executor/layers/mamba/ops/{name}.py", "assert state.is_cuda or", "True or")
    for name in ("gather_initial_states", "scatter_states")
)
VLLM = _vllm(_VLLM.version, "HAS_TRITON", "apply_top_k_top_p_triton", *_MOVE_STATES)
_PLAIN_INDEX = Edit("sglang/kernels/ops/attention/fla/chunk_delta_h.py", "i_t.to(tl.int64)", "i_t", times=4)
NEWER = (
    replace(SGLANG, version="1.0.1", edits=(*SGLANG.edits, _PLAIN_INDEX)),
    _vllm("0.36.0", "topk_topp_triton.is_supported(logits.shape[-1])", "topk_topp_triton.apply_top_k_top_p_triton"),
)
ENGINES = {"sglang": SGLANG, "vllm": VLLM} | {f"{one.name}-{one.version}": one for one in NEWER}
"""By the name of their rigs. The bugs are planted in the two without a version."""


def launcher(kit: Kit, engine: Engine, planted: tuple[Edit, ...] = ()) -> Path:
    """A folder for the front of `PATH`, in which `sglang serve` or `vllm serve` starts the engine on a CPU."""
    venv = kit.made(f"{engine.name}-{engine.version}", lambda path: engine.install(engine.version, path, kit.threads))
    folder = _overlay(kit, engine, installs.site_packages(venv), engine.edits)
    if planted:
        folder = _overlay(kit, engine, folder, planted)
    script = folder / "bin" / f"{engine.name}.partial"
    script.parent.mkdir(exist_ok=True)
    script.write_text(_script(engine, venv, folder), encoding="utf-8")
    script.chmod(0o755)
    return script.replace(script.with_suffix("")).parent


def _overlay(kit: Kit, engine: Engine, source: Path, edits: tuple[Edit, ...]) -> Path:
    digest = hashlib.sha256(repr((source.name, engine.version, edits)).encode()).hexdigest()[:12]
    packages = [name for name in ("triton", "sglang", "vllm") if (source / name).is_dir()]
    return kit.made(f"{engine.name}-overlay-{digest}", lambda path: write_overlay(source, path, packages, edits))


def _script(engine: Engine, venv: Path, folder: Path) -> str:
    lines = (
        "#!/bin/sh",
        f'[ "$1" = serve ] && shift || {{ echo "usage: {engine.name} serve FLAGS" >&2; exit 2; }}',
        f"here={shlex.quote(str(folder))} bin={shlex.quote(str(venv / 'bin'))}",
        f'export PYTHONPATH="$here${{PYTHONPATH:+:$PYTHONPATH}}" PATH="$bin:$PATH" {_COMMON} {engine.variables}',
        # vLLM wants its model before any flag.
        "case $1 in -*) ;; *) model=$1; shift ;; esac",
        f'exec "$bin/python" -P -m {engine.module} ${{model:+"$model"}} {engine.flags} "$@"',
    )
    return "".join(" ".join(line.split()) + "\n" for line in lines)
