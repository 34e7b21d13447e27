"""A server on loopback that speaks OCUDU's remote control protocol, with its checks and its silent failures."""

import json
import logging
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NoReturn, Self

from websockets.exceptions import ConnectionClosed
from websockets.sync.server import ServerConnection, serve

from sb3_nr import __version__
from sb3_nr.ran.protocol import (
    MAX_RATIO_KEY,
    MAX_SST,
    MEMBERS_KEY,
    MIN_RATIO_KEY,
    NO_SD,
    SET_RATIOS_COMMAND,
    SUBSCRIBE_COMMAND,
    SliceId,
    is_valid_plmn,
)

_logger = logging.getLogger(__name__)

_HOST = "127.0.0.1"
_MAX_REQUEST_BYTES = 16 * 1024
_CLOSE_TIMEOUT_S = 0.5
_REMOTE_CONTROL_VERSION = "1.0"
_METRICS_VERSION = "1.7"
_DESCRIPTIONS_BY_COMMAND = {
    "help": "Lists these commands",
    SUBSCRIBE_COMMAND: "Starts the reports",
    "metrics_unsubscribe": "Stops the reports",
    "quit": "Stops the mock gNB",
    SET_RATIOS_COMMAND: "Sets the quota of slices",
    "version": "Returns the versions",
}
_TYPE_NAMES = {str: "a string", int: "an integer", list: "an array"}


class _RequestError(Exception):
    """The text of an error reply. OCUDU rejects the same requests with other texts, so a client must not match them."""


class MockServer:
    """The protocol of the mock gNB. It serves in background threads while it is in a `with` block.

    :param set_ratios: Called with each member of a valid command, and with the minimum and the maximum in percent.
    :param port: The TCP port on 127.0.0.1. With 0, the system assigns one.
    """

    def __init__(self, set_ratios: Callable[[SliceId, int, int], None], port: int = 0) -> None:
        self._set_ratios = set_ratios
        self._subscribers: set[ServerConnection] = set()
        self._handlers: dict[str, Callable[[ServerConnection, dict[str, Any]], Any]] = {
            "help": self._list_commands,
            SUBSCRIBE_COMMAND: self._add_subscriber,
            "metrics_unsubscribe": lambda connection, _: self._subscribers.discard(connection),
            "quit": lambda *_: self.has_quit.set(),
            SET_RATIOS_COMMAND: self._handle_ratio_command,
            "version": self._get_versions,
        }
        self._server = serve(
            self._serve_client, _HOST, port, max_size=_MAX_REQUEST_BYTES, close_timeout=_CLOSE_TIMEOUT_S
        )
        self.port: int = self._server.socket.getsockname()[1]
        self.url = f"ws://{_HOST}:{self.port}"
        self.is_cell_active = True
        """While False, a command to set a quota fails."""
        self.has_subscriber = threading.Event()
        """Set by the first subscription to the metrics."""
        self.has_quit = threading.Event()
        """Set by `quit`, after which the server accepts no command."""

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()

    def publish(self, message: dict[str, Any] | str) -> None:
        """Send a message to every subscriber.

        :param message: A JSON object, which gets the current `timestamp` unless it has one, or any text.
        """
        text = message if isinstance(message, str) else _encode_message(message)
        for connection in tuple(self._subscribers):
            with suppress(ConnectionClosed):
                connection.send(text)

    def _serve_client(self, connection: ServerConnection) -> None:
        with suppress(ConnectionClosed):
            for frame in connection:
                connection.send(_encode_message(self._handle_frame(connection, frame)))
        self._subscribers.discard(connection)

    def _handle_frame(self, connection: ServerConnection, frame: str | bytes) -> dict[str, Any]:
        """Return the reply to a request. It has `cmd` once that was readable."""
        reply: dict[str, Any] = {}
        try:
            if isinstance(frame, bytes):
                raise _RequestError("a request must be a text frame, not a binary one")
            if self.has_quit.is_set():
                raise _RequestError("the gNB has stopped after a quit command")
            request = json.loads(frame, parse_constant=_reject_constant)
            reply["cmd"] = _get_field(request, "cmd", str)
            _check_version(request)
            if reply["cmd"] not in self._handlers:
                raise _RequestError(f"'cmd' must be one of {', '.join(self._handlers)}, not {reply['cmd']!r}")
            result = self._handlers[reply["cmd"]](connection, request)
        except (_RequestError, json.JSONDecodeError, RecursionError) as error:
            return reply | {"error": str(error)}
        return reply if result is None else reply | {"result": result}

    def _list_commands(self, *_: object) -> dict[str, Any]:
        return {"commands": [{"name": name, "description": _DESCRIPTIONS_BY_COMMAND[name]} for name in self._handlers]}

    def _get_versions(self, *_: object) -> dict[str, str]:
        return {
            "app_version": f"sb3-nr {__version__}",
            "build_hash": "mock",
            "remote_control_version": _REMOTE_CONTROL_VERSION,
            "metrics_version": _METRICS_VERSION,
        }

    def _add_subscriber(self, connection: ServerConnection, _: object) -> dict[str, str]:
        self._subscribers.add(connection)
        self.has_subscriber.set()
        return {"metrics_version": _METRICS_VERSION}

    def _handle_ratio_command(self, _: object, request: dict[str, Any]) -> None:
        policies = _get_field(request, "policies", object)
        if (resource_type := _get_field(policies, "resourceType", str)) != "PRB":
            raise _RequestError(f"'resourceType' must be 'PRB', not {resource_type!r}")
        slice_ids = [_parse_member(member) for member in _get_field(policies, MEMBERS_KEY, list)]
        min_ratio = _get_integer(policies, MIN_RATIO_KEY, 100, default=0)
        max_ratio = _get_integer(policies, MAX_RATIO_KEY, 100, default=100)
        _get_integer(policies, "dedicated_ratio", 100, default=0)  # OCUDU checks it, and does not use it
        if not self.is_cell_active:
            raise _RequestError("the quota was not set, since the cell is inactive")
        if MIN_RATIO_KEY not in policies and MAX_RATIO_KEY not in policies:
            _logger.warning("A command has neither ratio. The reply is a success, but nothing changes.")
            return
        for slice_id in slice_ids:
            self._set_ratios(slice_id, min_ratio, max_ratio)


def _encode_message(message: dict[str, Any]) -> str:
    timestamp = datetime.now(UTC).replace(tzinfo=None).isoformat(timespec="milliseconds")
    return json.dumps({"timestamp": timestamp} | message)


def _reject_constant(name: str) -> NoReturn:
    raise _RequestError(f"{name} is not valid JSON")


def _check_version(request: dict[str, Any]) -> None:
    """Reject a request whose optional `version` is not that of the interface."""
    if "version" not in request:
        return
    version = _get_field(request, "version", str)
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", version) or float(version) != float(_REMOTE_CONTROL_VERSION):
        raise _RequestError(f"'version' must be {_REMOTE_CONTROL_VERSION!r}, not {version!r}")


def _get_field(document: Any, key: str, expected_type: type) -> Any:
    if not isinstance(document, dict) or key not in document:
        raise _RequestError(f"the key {key!r} is required")
    if expected_type is not object and type(document[key]) is not expected_type:
        raise _RequestError(f"{key!r} must be {_TYPE_NAMES[expected_type]}")
    return document[key]


def _get_integer(document: dict[str, Any], key: str, maximum: int, default: int | None = None) -> int:
    if default is not None and key not in document:
        return default
    value = _get_field(document, key, int)
    if not 0 <= value <= maximum:
        raise _RequestError(f"{key!r} must be from 0 to {maximum}, not {value}")
    return value


def _parse_member(member: Any) -> SliceId:
    plmn = _get_field(member, "plmn", str)
    if not is_valid_plmn(plmn):
        raise _RequestError(f"'plmn' must be an MCC and an MNC, with 5 or 6 digits in all, not {plmn!r}")
    return SliceId(plmn, _get_integer(member, "sst", MAX_SST), _get_integer(member, "sd", NO_SD, default=NO_SD))
