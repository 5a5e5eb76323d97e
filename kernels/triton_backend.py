"""The bit-identical backend, for float32, bfloat16 and float16."""

from specparity.kernels.interface import Backend
from specparity.kernels.triton_attention import attention
from specparity.kernels.triton_delta import delta_rule
from specparity.kernels.triton_linear import linear
from specparity.kernels.triton_rows import log_softmax, rms_norm, rotary, store_kv, swiglu

TRITON = Backend(linear, rms_norm, rotary, swiglu, store_kv, attention, log_softmax, delta_rule)
