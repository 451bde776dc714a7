"""Running Python in a process of its own."""

import os
import subprocess
import sys


def python(*arguments, **env):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
