class UserError(Exception):
    """An error that the user can fix. The message names the cause and the fix."""


class UnsupportedModelError(UserError):
    """The network's code does something that a decoding backend cannot compute as `forward` does."""
