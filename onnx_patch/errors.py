"""The two ways in which a model or a node is turned down."""


class ModelError(ValueError):
    """The model is unreadable, malformed or past a limit. The message names the cause."""


class Refusal(Exception):
    """A node is valid, but a rule cannot take it. The message is the report's reason."""
