"""Why a stored file cannot be used."""


class UnusableError(Exception):
    """Its message is a reason that names no path, such as "it is truncated"."""


class LaterVersionError(UnusableError):
    pass


class OtherModelError(UnusableError):
    pass


def check_version(version: object, latest: int) -> int:
    text = str(version)
    if not (text.isascii() and text.isdigit() and len(text) < 9 and text[0] != "0"):
        raise UnusableError("it states no valid version")
    if int(text) > latest:
        raise LaterVersionError(
            f"it is in version {text} of the format, and this release reads up to {latest}"
        )
    return int(text)
