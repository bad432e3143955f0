"""The errors that a user can cause. Each names the cause and the place."""


class Error(Exception):
    """Base class of every error that tensorweld raises on purpose."""


class ParseError(Error):
    """The input is not a valid program."""


class ShapeError(Error):
    """An op was given operands or attributes that do not fit it."""


class UnsupportedError(Error):
    """The program is valid, but uses something that tensorweld cannot compile."""


class ArgumentError(Error):
    """An argument or option has the wrong count, shape, type or value, or fails a check."""


class LimitError(Error):
    """The program is past one of the documented limits."""


class CheckError(Error):
    """Checked mode caught generated code misusing memory. The fault is the compiler's."""


class HostCallError(Error):
    """A callback or another host call failed while the program ran."""


class CancelledError(Error):
    """The caller asked for a run to stop."""


class DeviceError(Error):
    """A GPU's driver or its compiler failed."""
