"""Draft trees as text."""

from collections.abc import Iterator

from specparity.engine.requests import Tokens
from specparity.engine.trace import DraftTree


def draw(actual: DraftTree, expected: DraftTree, actual_path: Tokens, expected_path: Tokens) -> str:
    """Both trees in one, with each node's path score, and the two accepted paths marked."""
    ours, theirs = (dict(zip(tree.paths, tree.scores, strict=True)) for tree in (expected, actual))
    scores = ours | theirs

    def notes(path: Tokens) -> Iterator[str]:
        if path not in ours or path not in theirs:
            yield "missing" if path in ours else "not in the oracle's tree"
        elif f"{ours[path]:.3f}" != f"{theirs[path]:.3f}":
            yield f"the oracle scores {ours[path]:.3f}"
        for name, taken in (("expected path", expected_path), ("actual path", actual_path)):
            if taken[: len(path)] == path:
                yield name

    def below(parent: Tokens, indent: str) -> Iterator[str]:
        children = sorted((path for path in scores if path and path[:-1] == parent), key=lambda path: -scores[path])
        for path in children:
            last, remarks = path == children[-1], ", ".join(notes(path))
            node = f"{indent}{'`-' if last else '|-'} {path[-1]} ({scores[path]:.3f})"
            yield f"{node:<28}<- {remarks}" if remarks else node
            yield from below(path, indent + ("   " if last else "|  "))

    return "\n".join([f"root {actual.tokens[0]}", *below((), "")])
