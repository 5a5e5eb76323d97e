"""Who owns which page of the paged caches, and which prefixes they hold. The tensors are in `model/storage.py`."""
