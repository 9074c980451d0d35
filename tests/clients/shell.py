"""Types into the shell on a terminal. usage: shell.py FRESHET_BINARY [ARGUMENT...]"""

import os
import pty
import select
import sys

UP, LEFT = "\x1b[A", "\x1b[D"


class Shell:
    def __init__(self):
        self.process, self.terminal = pty.fork()
        if self.process == 0:
            os.execve(sys.argv[1], [sys.argv[1], "sql", *sys.argv[2:]], {**os.environ, "TERM": "xterm"})
        self.type("", "Ctrl-D")

    def type(self, keys, expected):
        """Waits for `expected`, and for the prompt after it."""
        os.write(self.terminal, keys.encode())
        seen = b""
        while b"freshet> " not in seen.partition(expected.encode())[2]:
            assert select.select([self.terminal], [], [], 90)[0], seen
            seen += os.read(self.terminal, 4096)

    def leave(self):
        os.write(self.terminal, b"\x04")
        assert os.waitpid(self.process, 0)[1] == 0


shell = Shell()
shell.type("SET dt.args.n = 7;\r", "\n")
shell.type("SELECT nothing;\r", "unknown column")
shell.type("SELECT SESSION_CONFIGS()['dt.args.n'] || 'x' AS a;\r", "| 7x |")
shell.type("BEGIN STATEMENT SET;\rCREATE TABLE IF NOT EXISTS t AS SELECT 1 AS a;\rEND;\r", "t: ")
shell.type("SELECT 6\r* 7;\r", "| 42 ")
shell.type("CREATE CATALOG c WITH (type = none, password = hunter22);\r", "error")
shell.leave()

# Both lines come back as one statement, and the one with a password does not come back at all.
shell = Shell()
shell.type(f"{UP}{LEFT}0\r", "| 420 ")
shell.leave()
