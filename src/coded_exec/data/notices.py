"""Warnings that point at the user's own line, however deep in this package they arise."""

import os
import sys
import warnings

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def warn_at_users_line(message: str) -> None:
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
