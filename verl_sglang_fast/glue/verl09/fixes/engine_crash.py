"""A scheduler that crashes sends its server SIGQUIT, which a shell has ignored for a command that ends in "&".

verl would then wait for ever. See https://www.gnu.org/software/bash/manual/html_node/Signals.html
"""

from __future__ import annotations

import ctypes
import signal


def die_with_the_schedulers() -> None:
    """Python sets a signal's action only in its main thread, and a Ray actor's methods do not run there."""
    if signal.getsignal(signal.SIGQUIT) == signal.SIG_IGN:
        ctypes.CDLL(None).signal(signal.SIGQUIT, ctypes.c_void_p(signal.SIG_DFL))
