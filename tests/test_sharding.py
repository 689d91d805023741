import socket
import subprocess
import sys
from pathlib import Path

import pytest


def run_together(*argument_lists):
    processes = [
        subprocess.Popen([sys.executable, "-m", "tests.sharded", *arguments], cwd=Path(__file__).parents[1])
        for arguments in argument_lists
    ]
    try:
        return [process.wait(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("axes", ["auto", "explicit"])
def test_four_devices_give_the_result_of_one(axes):
    assert run_together([axes]) == [0]


@pytest.mark.slow
def test_two_processes_give_the_result_of_one():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = str(listener.getsockname()[1])
    assert run_together(["process", port, "0"], ["process", port, "1"]) == [0, 0]
