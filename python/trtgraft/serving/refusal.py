"""The error that a client gets in place of an answer."""

from http import HTTPStatus


class RequestError(Exception):
    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status


def quoted(value: object) -> str:
    """A client's value, short enough to send back."""
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:200]}..."
