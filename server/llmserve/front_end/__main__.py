"""A front-end process: `python -m llmserve.front_end DOOR_FD SOCKET_FD LAUNCHER_PID`."""

import os
import signal
import socket
import sys

from llmserve.instance.lifetime import join_launcher


def main() -> None:
    door_fd, socket_fd, launcher_pid = map(int, sys.argv[1:])
    channel = join_launcher(socket_fd, launcher_pid)
    # The launcher says when to stop, even if a service manager signals every process.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    from llmserve.front_end.worker import run  # a second's work, so after the lines above

    run(channel, socket.socket(fileno=socket_fd), socket.socket(fileno=door_fd))
    os._exit(0)  # it has nothing to save, and a thread may still be tokenising for nobody


if __name__ == "__main__":
    main()
