"""vLLM and SGLang on a CPU. docs/rigs-cpu.md lists every change that this makes to them."""
