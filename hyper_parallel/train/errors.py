"""Faults that the user can put right. The command line shows their message and no traceback."""


class TrainError(Exception):
    """The message names the cause and the fix."""


class ConfigError(TrainError):
    """A config that cannot be read, or whose values do not fit each other, the model or the job."""


class Diverged(TrainError):
    """A loss or gradient is not finite. All ranks find that in the same step."""


class BadData(TrainError):
    """A token file has a fault. All ranks find that before the step that would read it changes anything."""
