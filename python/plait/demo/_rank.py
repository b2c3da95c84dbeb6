"""One rank of the demo, as a script. Its arguments: a UTF-8 file and the steps."""

import signal
import sys
from pathlib import Path

if __name__ == "__main__":
    # Ctrl-C ends a rank with no traceback, also during the seconds that PyTorch takes to import.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    from plait.demo._main import run_demo

    path, steps = sys.argv[1:]
    run_demo(Path(path).read_bytes().decode(), int(steps))
