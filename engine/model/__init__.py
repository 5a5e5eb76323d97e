"""Llama-family models, with sliding windows, routed experts, recurrent layers and LoRA, and their caches' tensors."""
