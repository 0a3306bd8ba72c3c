"""The images of open requests, in bounded memory.

A processor's pixel values may be a thousand times the size of the file. So an image keeps its file, and where
there is no room for its pixel values, they are made again when a step needs them.
"""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass

from torch import Tensor

from ..errors import Overloaded
from ..models.vision import TileInputs

MAX_FILE_BYTES = 2**30
PIXEL_BYTES = 2**29
_KNOWN_LAYOUTS = 256
# A step waits this long for pixel values, so that the host's loop does not spin.
_WAIT_SECONDS = 0.001


@dataclass(frozen=True)
class Layout:
    """What a prompt needs to know of an image."""

    # What stands for it in the text, and how many tokens that is.
    text: str
    length: int
    # How many of those are placeholders for features, in equal shares for each tile.
    placeholders: int
    tile_count: int
    grid: Tensor | None


Process = Callable[[bytes], tuple[Layout, list[TileInputs]]]


class _Allowance:
    """Counts bytes for as long as their owners live."""

    def __init__(self) -> None:
        self.used = 0
        # An owner may be collected on a thread that holds the lock.
        self._lock = threading.RLock()

    def take(self, owner: object, size: int, limit: float) -> bool:
        with self._lock:
            if self.used + size > limit:
                return False
            self.used += size
        weakref.finalize(owner, self._give_back, size)
        return True

    def _give_back(self, size: int) -> None:
        with self._lock:
            self.used -= size


class StoredImage:
    layout: Layout

    def __init__(self, digest: bytes, make: Callable[[], "futures.Future[list[TileInputs]]"]) -> None:
        self.digest, self._make = digest, make
        self.made: futures.Future[list[TileInputs]] | None = None

    def tiles(self) -> list[TileInputs] | None:
        if self.made is None:
            self.made = self._make()
        if not futures.wait([self.made], _WAIT_SECONDS).done:
            return None
        return self.made.result()

    def release(self) -> None:
        self.made = None


class ImageStore:
    """Any thread may add to it. Of an image that nothing refers to, only the layout is kept."""

    def __init__(self) -> None:
        self.files, self.pixels = _Allowance(), _Allowance()
        self._images: weakref.WeakValueDictionary[bytes, StoredImage] = weakref.WeakValueDictionary()
        self._layouts: OrderedDict[bytes, Layout] = OrderedDict()
        self._lock = threading.Lock()
        self._pool = futures.ThreadPoolExecutor(2, "marula-pixels")

    def add(self, digest: bytes, file: bytes, process: Process) -> StoredImage:
        """`digest` must tell apart both files and ways to process them."""
        with self._lock:
            image, layout = self._images.get(digest), self._layouts.get(digest)
        if image:
            return image
        image = StoredImage(digest, lambda: self._pool.submit(lambda: process(file)[1]))
        if not self.files.take(image, len(file), MAX_FILE_BYTES):
            raise Overloaded(
                f"the images of open requests are over the limit of {MAX_FILE_BYTES >> 20} MiB; "
                "send fewer at a time"
            )
        # A known image may well be in the encoder cache or in a cached prefix, so it is not decoded yet.
        if layout is None:
            layout, tiles = process(file)
            made: futures.Future[list[TileInputs]] = futures.Future()
            made.set_result(tiles)
            if self.pixels.take(
                made, sum(each.nbytes for tile in tiles for each in tile.values()), PIXEL_BYTES
            ):
                image.made = made
        image.layout = layout
        with self._lock:
            self._layouts[digest] = layout
            self._layouts.move_to_end(digest)
            if len(self._layouts) > _KNOWN_LAYOUTS:
                self._layouts.popitem(last=False)
            return self._images.setdefault(digest, image)
