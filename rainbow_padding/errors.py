"""The one exception for mistakes that a user can fix."""


class UserError(ValueError):
    """Bad input. The command line prints the message, which names the cause and the fix, and exits with 2."""


def require(condition: object, message: str) -> None:
    """Raise `UserError(message)` unless `condition` holds."""
    if not condition:
        raise UserError(message)


def require_at_least(minimum: float, **flags: float | None) -> None:
    """Check numeric flags by name. Unset flags pass; NaN and infinity do not."""
    for name, value in flags.items():
        in_range = value is None or minimum <= value < float("inf")
        require(in_range, f"--{name} must be at least {minimum} and finite, not {value}.")
