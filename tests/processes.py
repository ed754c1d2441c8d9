import os
import subprocess
import sys


def run_python(*arguments, check=True):
    """Run a new interpreter that finds the same modules as this one."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, env=environment, timeout=400
    )
    assert not (check and run.returncode), run.stderr.decode()
    return run
