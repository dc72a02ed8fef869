"""Makes a worker log what the driver would, so that `logging.info` in a function shows as it does in a plain loop.

Handlers cannot travel. So a worker takes the loggers' levels, and has one handler that writes to its own standard
stream, with the level and format of the root logger's first handler that does not write to a file. If they all do,
it shows warnings and errors, which would otherwise be lost.
"""

import functools
import logging
import sys
from typing import Any, Literal, NamedTuple

_STYLES: dict[type, Literal["%", "{", "$"]] = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}
_HANDLER_NAME = "coded_exec.driver"
_UNCHANGED = object()  # a key that we leave in the root logger's cache, which any call of `setLevel` empties


class Console(NamedTuple):
    """What a worker needs in order to imitate one of the driver's handlers."""

    to_stdout: bool
    level: int
    format: str | None
    date_format: str | None
    style: Literal["%", "{", "$"]


class LogSettings(NamedTuple):
    levels: dict[str, int]  # of the loggers that have one, by name. The root logger's name is "".
    console: Console | None


class _LogTracker:
    def __init__(self) -> None:
        self._settings = LogSettings({}, None)
        self._handlers: list[object] = []  # the root logger's, when `_settings` was made

    def current(self) -> LogSettings:
        """This runs for each function that is sent, so it looks at the loggers only after a change."""
        root = logging.root
        cache, handlers = (
            getattr(root, "_cache", {}),
            [(each, each.level, each.formatter) for each in root.handlers],
        )
        if _UNCHANGED not in cache or handlers != self._handlers:
            cache[_UNCHANGED] = True
            self._settings, self._handlers = LogSettings(_levels(), _console()), [*handlers]
        return self._settings


def _levels() -> dict[str, int]:
    """Ray's loggers are left to Ray. One of a library's own class is left out, since only that library can make it."""
    named = {
        name: logger.level
        for name, logger in logging.root.manager.loggerDict.copy().items()
        if type(logger) is logging.Logger and logger.level and name.partition(".")[0] != "ray"
    }
    return {"": logging.root.level, **named}


def _console() -> Console | None:
    for handler in logging.root.handlers:
        if not isinstance(handler, logging.FileHandler | logging.NullHandler):
            to_stdout = getattr(handler, "stream", None) in (sys.stdout, sys.__stdout__)
            formatter = handler.formatter
            # A subclass's format, or one with a filter, may name fields that a worker's records lack.
            if type(formatter) is not logging.Formatter or handler.filters:
                return Console(
                    to_stdout, handler.level, logging.BASIC_FORMAT if formatter else None, None, "%"
                )
            style = _STYLES.get(type(formatter._style), "%")
            return Console(to_stdout, handler.level, formatter._fmt, formatter.datefmt, style)
    return Console(False, logging.WARNING, logging.BASIC_FORMAT, None, "%") if logging.root.handlers else None


def apply_log_settings(wanted: LogSettings, before: LogSettings) -> None:
    """Applies what the driver has changed since `before`, so that what an initializer has set is kept."""
    for name in {*wanted.levels, *before.levels}:
        if (level := wanted.levels.get(name, logging.NOTSET)) != before.levels.get(name):
            logging.getLogger(name).setLevel(level)
    if wanted.console == before.console:
        return
    for handler in [
        each for each in logging.root.handlers if each.name == _HANDLER_NAME or _is_default(each)
    ]:
        logging.root.removeHandler(handler)
    if console := wanted.console:
        handler = logging.StreamHandler(sys.stdout if console.to_stdout else sys.stderr)
        handler.name, handler.level = _HANDLER_NAME, console.level
        handler.formatter = logging.Formatter(
            console.format, console.date_format, console.style, validate=False
        )
        logging.root.addHandler(handler)
        vars(logging)["basicConfig"] = _configure_instead


@functools.wraps(_basic_config := logging.basicConfig)
def _configure_instead(**options: Any) -> None:
    """Lets the `basicConfig` of an initializer take effect. It does nothing while there is a handler, such as ours."""
    for handler in [each for each in logging.root.handlers if each.name == _HANDLER_NAME]:
        logging.root.removeHandler(handler)
    _basic_config(**options)


def _is_default(handler: logging.Handler) -> bool:
    """Whether this is the handler that a call such as `logging.warning` adds when there is none."""
    return (
        type(handler) is logging.StreamHandler
        and getattr(handler.formatter, "_fmt", "") == logging.BASIC_FORMAT
    )


current_log_settings = _LogTracker().current
