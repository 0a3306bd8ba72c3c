"""A vector as JSON. Python's own encoder would take a tenth of a small model's time."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json

from ...messages import LazyJson

# So many significant digits bring any float32 back. Its exact value would print with seventeen.
_DIGITS = 9


class Floats(LazyJson):
    def __init__(self, values: NDArray[np.float32]) -> None:
        self._values = values

    def pieces(self) -> Iterable[bytes]:
        values = self._values.astype(np.float64)
        scales = 10.0 ** (_DIGITS - 1 - np.floor(np.log10(np.abs(values) + (values == 0))))
        return [to_json((np.rint(values * scales) / scales).tolist())[1:-1]]

    def size(self) -> int:
        return (_DIGITS + 5) * len(self._values)
