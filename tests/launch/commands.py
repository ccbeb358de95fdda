"""Commands to give to `tracelens run` and `tracelens tune`."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[2] / "fixtures" / "frameworks" / "unaware.py"
ALONE = [sys.executable, str(SCRIPT)]
TWO_RANKS = [
    sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", str(SCRIPT),
]  # fmt: skip


def start(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-m", "tracelens", *map(str, arguments)],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **environment},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(*arguments, typed="", **environment):
    with start(*arguments, **environment) as process:
        printed, said = process.communicate(typed, timeout=600)
    return subprocess.CompletedProcess(arguments, process.returncode, printed, said)
