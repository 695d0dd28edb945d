"""Where the server's log goes, and in what form."""

import logging
import sys

from rich.console import Console
from rich.file_proxy import FileProxy

from llmserve.api.settings import HttpSettings


def configure(console: Console, settings: HttpSettings) -> None:
    # On a terminal, through the console, which puts the lines above the live table.
    stream = FileProxy(console, sys.stderr) if console.is_terminal else sys.stderr
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S", stream=stream)
    logging.getLogger("llmserve").setLevel(logging.INFO)
