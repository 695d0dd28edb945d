"""Makes a JSON line of all that this process and its children print."""

import contextlib
import io
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator

from llmserve.logs import json_line
from llmserve_planner.errors import LlmserveError

_STDOUT, _STDERR = 1, 2
_END = b"\0end\n"  # a child that lingers would keep the pipe from ending by itself
_MAX_LINE_BYTES = 2**20
_LAST_LINES_S = 2.0


@contextlib.contextmanager
def json_output() -> Iterator[None]:
    """Everything goes to standard output, the failure that ends the block too.

    It takes over the descriptors, because back ends and their libraries print as they please.
    """
    with _relayed():
        try:
            yield
        except Exception as error:
            expected = isinstance(error, LlmserveError)
            fields = {} if expected else {"traceback": traceback.format_exc()}
            print(json_line(time.time(), "error", str(error) or type(error).__name__, **fields))
            raise SystemExit(1) from None


@contextlib.contextmanager
def _relayed() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    originals = {number: os.dup(number) for number in (_STDOUT, _STDERR)}
    source, sink = os.pipe()
    relay = threading.Thread(target=_relay, args=(source, os.dup(_STDOUT)), daemon=True)
    relay.start()
    for number in originals:
        os.dup2(sink, number)
    try:
        yield
    finally:
        os.set_blocking(sink, False)  # a log that nobody reads must not keep the process alive
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            os.write(sink, b"\n" + _END)
        for number, original in originals.items():
            os.dup2(original, number)
            os.close(original)
        os.close(sink)
        relay.join(_LAST_LINES_S)


def _relay(source: int, destination: int) -> None:
    with os.fdopen(source, "rb") as lines, os.fdopen(destination, "wb", buffering=0) as output:
        while (line := lines.readline(_MAX_LINE_BYTES)) not in (b"", _END):
            if text := line.decode(errors="replace").rstrip():
                with contextlib.suppress(OSError):  # a full log disk must not stop the service
                    output.write(f"{_as_record(text)}\n".encode())


def _as_record(text: str) -> str:
    if text.startswith('{"time": '):
        with contextlib.suppress(ValueError):
            json.loads(text)
            return text
    return json_line(time.time(), "info", text)
