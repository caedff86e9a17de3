"""What both ends of an agent's WebSocket share: whole messages in, whole messages out."""

import logging

from picows import WSFrame, WSListener, WSMsgType, WSTransport

# A connection's buffer starts at this size and grows when needed. A broker has thousands.
READ_BUFFER_BYTES = 2048

# The library would log every connection.
library_log = logging.getLogger("picows")
library_log.setLevel(logging.ERROR)

_BINARY, _TEXT = WSMsgType.BINARY, WSMsgType.TEXT


class Socket(WSListener):
    transport: WSTransport

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        # A proxy may cut a message into several frames.
        self._unfinished: tuple[WSMsgType, bytearray] | None = None

    def on_text(self, data: bytes) -> None:
        raise NotImplementedError

    def on_binary(self, data: bytes) -> None:
        raise NotImplementedError

    def on_ws_connected(self, transport: WSTransport) -> None:
        self.transport = transport

    def on_ws_frame(self, transport: WSTransport, frame: WSFrame) -> None:
        kind, data = frame.msg_type, frame.get_payload_as_bytes()
        if not frame.fin or (self._unfinished and kind == WSMsgType.CONTINUATION):
            kind, whole = self._unfinished = self._unfinished or (kind, bytearray())
            whole += data
            if len(whole) > self._most_bytes:
                return self.close()
            if not frame.fin:
                return None
            data, self._unfinished = bytes(whole), None
        if kind == _BINARY:
            return self.on_binary(data)
        if kind == _TEXT:
            return self.on_text(data)
        return self.close() if kind == WSMsgType.CLOSE else None

    def send_text(self, data: bytes) -> None:
        self.transport.send(_TEXT, data)

    def send_binary(self, data: bytes) -> None:
        self.transport.send(_BINARY, data)

    def close(self, *, flush: bool = False) -> None:
        self.transport.disconnect(graceful=flush)

    def pause_writing(self) -> None:
        """Senders wait for replies, which bounds what is buffered."""

    def resume_writing(self) -> None:
        """See `pause_writing`."""
