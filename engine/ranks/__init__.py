"""Tensor, pipeline and data parallelism. Every rank runs the whole step loop, on its share of the models."""
