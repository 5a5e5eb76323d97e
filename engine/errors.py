"""The one exception that means bad input and not a bug."""


class InputError(ValueError):
    """Something that the user gave cannot be used. The message is one line and names the cause."""


def insist(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)
