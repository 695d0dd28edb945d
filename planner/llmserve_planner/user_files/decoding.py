"""From a file's bytes to text with plain line ends."""

import json
import re

from llmserve_planner.user_files.cells import BadFile

_NOT_TEXT = {
    b"PK\x03\x04": "it is a workbook or a zip file. Save the sheet as CSV.",
    b"\xd0\xcf\x11\xe0": "it is a workbook. Save the sheet as CSV.",
    b"\x1f\x8b": "it is compressed. Unpack it with gunzip.",
}


def decode(raw: bytes) -> str:
    for magic, problem in _NOT_TEXT.items():
        if raw.startswith(magic):
            raise BadFile(problem)
    encoding = json.detect_encoding(raw)  # any of the UTFs, with or without a BOM
    text = raw.decode(encoding, "replace")
    if encoding == "utf-8" and "\ufffd" in text:
        text = raw.decode("cp1252", "replace")
    text = text.rstrip("\0\x1a")  # what a power cut, or DOS, leaves at the end
    if "\0" in text:
        raise BadFile("it is not text. Save it as CSV.")
    return re.sub(r"\r+\n?", "\n", text)
