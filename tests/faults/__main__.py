"""The long form of the kill trial: `python -m tests.faults [KILLS [SEED]]`."""

import os
import sys
import tempfile
from pathlib import Path

from tests.faults.kills import run_trial
from tests.support.s3 import S3Server

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, S3Server() as s3:
        os.environ.update(s3.environment, EVALSINKS_STATE_DIR=f"{scratch}/state")
        done = run_trial(Path(scratch, "reports"), s3, *map(int, sys.argv[1:] or [200]))
    print(f"{done.kills.total()} kills {dict(done.kills)}; acknowledged {dict(done.acknowledged)}; none lost")
