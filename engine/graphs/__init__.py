"""Padded graphs: CUDA graphs on a GPU, recorded operations on a CPU."""
