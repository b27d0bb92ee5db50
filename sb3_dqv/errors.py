"""Errors that callers may want to tell apart."""


class NonFiniteError(ValueError):
    """The environment returned a NaN or an infinity."""


class DivergenceError(ValueError):
    """A loss or a weight is no longer finite."""


class FileFormatError(ValueError):
    """A stored file is damaged, too new, or not what the caller asked for."""


def check_version(what: str, found: int, supported: int) -> None:
    """Refuse a file that a later release wrote."""
    if found > supported:
        raise FileFormatError(
            f"{what} has format version {found}, newer than version {supported} that this sb3-dqv reads. Upgrade sb3-dqv."
        )
