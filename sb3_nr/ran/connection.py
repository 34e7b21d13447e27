"""The client's WebSocket connection to a gNB, on which replies and metrics arrive mixed."""

import json
import socket
import time
from collections import deque
from contextlib import ExitStack
from typing import Any, NamedTuple

from websockets.exceptions import InvalidURI, WebSocketException
from websockets.sync.client import connect
from websockets.uri import WebSocketURI, parse_uri

from sb3_nr._utils.errors import InputError

_MAX_MESSAGE_BYTES = 2**25  # a UE takes about 1 kB of a report
_CLOSE_TIMEOUT_S = 0.5


class ConnectionLostError(Exception):
    """The connection could not be opened, has closed, or gave no reply in time."""


class CommandError(Exception):
    """A command was not carried out: the gNB replied with an error, or the command failed the client's own check."""


class Notification(NamedTuple):
    """A message that is not a reply."""

    arrival_s: float  # by `time.monotonic`
    document: dict[str, Any] | None  # None unless the message is a JSON object


def parse_url(url: str) -> WebSocketURI:
    """Parse the URL of a gNB, or raise `InputError`.

    :param url: A ws:// or wss:// URL.
    """
    try:
        return parse_uri(url)
    except (InvalidURI, ValueError) as error:
        raise InputError(f"the URL must have the form ws://HOST:PORT, not {url!r:.80}") from error


class GnbConnection:
    """An open connection. The constructor and every method but `close` can raise `ConnectionLostError`.

    :param url: The gNB's URL. No other address is contacted: neither a proxy nor the target of a redirect.
    :param timeout_s: The time limit for connecting, and for each reply.
    """

    def __init__(self, url: str, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._notifications: deque[Notification] = deque()
        address = parse_url(url)
        with ExitStack() as resources:
            try:
                # Given a socket, the library uses no proxy and follows no redirect.
                tcp_socket = resources.enter_context(socket.create_connection((address.host, address.port), timeout_s))
                tcp_socket.settimeout(None)
                self._websocket = resources.enter_context(
                    connect(
                        url,
                        sock=tcp_socket,
                        open_timeout=timeout_s,
                        close_timeout=_CLOSE_TIMEOUT_S,
                        max_size=_MAX_MESSAGE_BYTES,
                    )
                )
            except (OSError, ValueError, WebSocketException) as error:
                raise ConnectionLostError(f"cannot connect to {url}: {error}") from error
            self._resources = resources.pop_all()

    def send_command(self, command: dict[str, Any]) -> None:
        """Send a command, and wait for its reply. Replies have no id, so after a timeout the connection is closed.

        :param command: The request, with its `cmd`.
        :raises CommandError: If the reply is an error.
        """
        try:
            self._websocket.send(json.dumps(command))
        except (OSError, WebSocketException) as error:
            raise ConnectionLostError(f"the connection is lost: {error}") from error
        deadline_s = time.monotonic() + self._timeout_s
        while (remaining_s := deadline_s - time.monotonic()) > 0:
            reply = self._receive_message(remaining_s)
            if reply and "error" in reply:
                raise CommandError(f"the gNB rejected {command['cmd']}: {reply['error']!s:.200}")
            if reply and reply["cmd"] == command["cmd"]:
                return
        self.close()
        raise ConnectionLostError(f"no reply to {command['cmd']} within {self._timeout_s:g} s")

    def receive_notifications(self, timeout_s: float) -> list[Notification]:
        """Return all notifications that have arrived, oldest first.

        :param timeout_s: How long to wait if there is none.
        """
        if not self._notifications:
            self._receive_message(timeout_s)
        deadline_s = time.monotonic() + self._timeout_s  # in case messages arrive faster than they are parsed
        received_count = 0
        while len(self._notifications) > received_count and time.monotonic() < deadline_s:
            received_count = len(self._notifications)
            self._receive_message(0)
        notifications = list(self._notifications)
        self._notifications.clear()
        return notifications

    def close(self) -> None:
        """Close the connection. Idempotent."""
        self._resources.close()

    def _receive_message(self, timeout_s: float) -> dict[str, Any] | None:
        """Receive at most one message. Return it if it is a reply, and queue it otherwise."""
        try:
            frame = self._websocket.recv(timeout_s)
        except TimeoutError:
            return None
        except (OSError, WebSocketException) as error:
            raise ConnectionLostError(f"the connection is lost: {error}") from error
        try:
            document = json.loads(frame)
        except ValueError, RecursionError:
            document = None
        if not isinstance(document, dict):
            document = None
        elif "cmd" in document or "error" in document:
            return document
        self._notifications.append(Notification(time.monotonic(), document))
        return None
