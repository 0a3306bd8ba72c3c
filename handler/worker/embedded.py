"""The embedded back end's worker: the service in a process of its own, with no Java in between."""

import contextlib
import selectors
import socket

from .frames import READ_SIZE, Order, Unpacker, pack
from .service import Service
from .startup import Link


def serve(service: Service, gateway: socket.socket) -> None:
    """Take orders between steps, until the gateway closes the socket."""
    unpacker = Unpacker()
    selector = selectors.DefaultSelector()
    selector.register(gateway, selectors.EVENT_READ)
    while True:
        if not service.busy or unpacker.midway or selector.select(0):
            if not (data := gateway.recv(READ_SIZE)):
                return
            pieces = [piece for frame in unpacker.feed(data) for piece in service.take(Order(*frame))]
        else:
            pieces = service.step()
        if pieces:
            gateway.sendall(b"".join(map(pack, pieces)))


if __name__ == "__main__":
    link = Link()
    with contextlib.suppress(ConnectionError):
        serve(link.load(), link.socket)
