"""The embedded back end's worker: the service in a process of its own, with no Java in between."""

import contextlib
import selectors
import socket
import time

from .frames import READ_SIZE, Frame, ResponseChunk, Unpacker, WorkerRequest, pack
from .service import Service
from .startup import Link

# While large bodies keep coming, a step runs after this long.
_READING_SECONDS = 0.05


def serve(service: Service, gateway: socket.socket) -> None:
    """Take requests between steps, until the gateway closes the socket."""
    unpacker = Unpacker()
    selector = selectors.DefaultSelector()
    selector.register(gateway, selectors.EVENT_READ)

    def send(chunks: list[ResponseChunk]) -> None:
        if chunks:
            gateway.sendall(b"".join(map(pack, chunks)))

    while True:
        frames: list[Frame] = []
        deadline = time.monotonic() + _READING_SECONDS
        while not (service.busy or frames) or (
            time.monotonic() < deadline and (unpacker.midway or selector.select(0))
        ):
            if not (data := gateway.recv(READ_SIZE)):
                return
            frames += unpacker.feed(data)
        for frame in frames:
            send(service.take(WorkerRequest(*frame)))
        send(service.step())


if __name__ == "__main__":
    link = Link()
    with contextlib.suppress(ConnectionError):
        serve(link.load(), link.socket)
