"""How a command reports bad input."""


class CommandError(Exception):
    """A command cannot go on. The message is one line that names the cause."""
