"""How the gateway and the worker talk, over a socket or inside TorchServe's requests and replies."""

import json
import socket
import struct
from typing import Any, NamedTuple

READ_SIZE = 2**18
# Two routes that no client can name: one stops a request, the other asks for the runtime's figures.
ABORT = "abort"
STATS = "stats"
_SIZES = struct.Struct("!II")

Frame = tuple[Any, ...]


class WorkerRequest(NamedTuple):
    """A request on its way to the worker."""

    id: str
    route: str
    body: bytes = b""


class ResponseChunk(NamedTuple):
    """A whole plain reply, or some whole events of a streamed one."""

    id: str
    status: int
    streamed: bool
    last: bool
    # `Trace.facts`, in a reply's first and last chunks, with `content_type` if the reply is not JSON.
    facts: dict[str, Any] | None
    data: bytes

    @property
    def content_type(self) -> str:
        usual = "text/event-stream" if self.streamed else "application/json"
        return str((self.facts or {}).get("content_type", usual))


def pack(frame: Frame) -> bytes:
    """A frame is some JSON values and then bytes."""
    head = json.dumps(frame[:-1]).encode()
    return b"".join((_SIZES.pack(len(head), len(frame[-1])), head, frame[-1]))


class Unpacker:
    """Finds the frames in bytes that arrive cut at any place."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    @property
    def midway(self) -> bool:
        return bool(self._buffer)

    def feed(self, data: bytes) -> list[Frame]:
        buffer, frames = self._buffer, []
        buffer += data
        while len(buffer) >= _SIZES.size:
            head_size, data_size = _SIZES.unpack_from(buffer)
            middle = _SIZES.size + head_size
            if len(buffer) < middle + data_size:
                break
            head = json.loads(buffer[_SIZES.size : middle])
            frames.append((*head, bytes(buffer[middle : middle + data_size])))
            del buffer[: middle + data_size]
        return frames


def send_note(link: socket.socket, note: Any) -> None:
    link.sendall(pack((note, b"")))


def receive_note(link: socket.socket) -> Any:
    """Wait for a note, after which its sender waits too. None means that the link closed."""
    unpacker = Unpacker()
    while data := link.recv(READ_SIZE):
        for note, _ in unpacker.feed(data):
            return note
    return None
