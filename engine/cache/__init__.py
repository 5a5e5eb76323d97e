"""The paged caches: their tensors on the device, and who owns which page on the host."""
