"""`register_joblib`, apart from the back end so that only a call of it imports joblib."""

import inspect
from functools import partial
from typing import Any

from .executor import Executor


def register_joblib(**options: Any) -> None:
    """Adds the joblib back end "coded_exec". It takes `Executor`'s options, and `max_workers` is for `n_jobs=-1`.

    Its processes start on first use, and stay until the program ends or this is called again.
    """
    inspect.signature(Executor).bind(**options)
    try:
        import joblib
    except ImportError as error:
        raise ImportError("register_joblib needs joblib. Install coded-exec[joblib].") from error
    from .joblib_backend import JoblibBackend, WarmExecutor

    joblib.register_parallel_backend("coded_exec", partial(JoblibBackend, WarmExecutor(options)))
