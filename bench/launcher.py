"""launcher.py COMMAND...: runs COMMAND, then prints its exit status, CPU seconds, wall seconds and peak RSS.

A child's ru_maxrss starts at the size of the process that forked it. The harness grows as it checks output, so
commands are forked from this bare interpreter instead. Keep its imports few.
"""

import os
import sys
import time

if __name__ == "__main__":
    began = time.monotonic()
    pid = os.fork()
    if pid == 0:
        os.dup2(2, 1)
        os.execvp(sys.argv[1], sys.argv[1:])
    # The usage covers every thread, and every descendant that was waited for.
    _, status, usage = os.wait4(pid, 0)
    wall = time.monotonic() - began
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime, wall, peak_bytes)
