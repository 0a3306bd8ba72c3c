"""Passes the Hub client's progress on to Marula's own bar."""

import threading
from concurrent.futures import CancelledError
from typing import Any

from huggingface_hub.utils import tqdm

from .progress import Advance


def relay(advance: Advance, cancelled: threading.Event) -> type[tqdm]:
    """A `tqdm_class` that counts the bytes that reach the file, and stops a download that is cancelled."""

    class Relay(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(disable=True)

        def update(self, n: float | None = 1) -> None:
            if cancelled.is_set():
                raise CancelledError
            advance(int(n or 0))

        # Xet also reports the bytes that cross the network. Without these two, it gives those to `update`.
        def update_transfer(self, n: float | None = 1) -> None:
            self.update(0)

        def set_transfer_postfix_str(self, *args: Any, **options: Any) -> None:
            pass

    return Relay
