"""Refusing what a later release stored."""


def require_readable(subject: str, version: int, newest: int) -> None:
    if version > newest:
        raise ValueError(
            f"{subject} has format {version}, and this release reads up to {newest}. Upgrade lightning-vocal."
        )
