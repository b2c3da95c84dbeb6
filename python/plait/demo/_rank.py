"""One rank of the demo, as a script. Its arguments: a UTF-8 file and the steps.

For `--chaos` there are two more: the journal's path, and the number of rounds of kills.
"""

import signal
import sys
from pathlib import Path

if __name__ == "__main__":
    # Ctrl-C ends a rank with no traceback, also during the seconds that PyTorch takes to import.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    path, steps, *chaos = sys.argv[1:]
    text = Path(path).read_bytes().decode()
    if chaos:
        from plait.demo._elastic_training import train

        train(text, int(steps), journal_path=chaos[0], rounds=int(chaos[1]))
    else:
        from plait.demo._main import run_demo

        run_demo(text, int(steps))
