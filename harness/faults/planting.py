from contextlib import contextmanager


@contextmanager
def planted(names):
    yield
