"""vLLM and SGLang on a CPU. docs/vllm-sglang.md lists every change that this makes to them."""
