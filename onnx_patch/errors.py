"""The ways in which a model, an option or a node is turned down."""


class ModelError(ValueError):
    """The model is unreadable, malformed or past a limit. The message names the cause."""


class OptionError(ModelError):
    """An option names something that the model does not have."""


class Refusal(Exception):
    """A node is valid, but a rule cannot take it. The message is the report's reason."""
