"""Failures whose message says all there is to say, so they are shown without our own traceback."""


class UsageError(Exception):
    """Bad options or input. The message names the cause, and the flag or row to change."""


class RunError(Exception):
    """A run that has started cannot go on. The message says why."""


def is_lost_peer(error: Exception) -> bool:
    """Whether this is only the consequence of another rank's end."""
    return type(error).__module__.startswith("torch.distributed") or "gloo/transport" in str(error)
