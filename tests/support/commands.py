"""Programs run as a user would run them."""

import json
import os
import subprocess
import sys


def run(*command, cwd=None, **environment):
    """What a command that must succeed printed."""
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def archkiln(*arguments, cwd=None):
    """A command's JSON, which has "error" if it was refused. In a process, since it builds."""
    command = [sys.executable, "-m", "archkiln", *arguments, "--json"]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.stdout, done.stderr
    result = json.loads(done.stdout)
    return result | ({"error": done.stderr} if "error" in result else {})
