"""The portable stack's start-up hook, which also keeps Ray on loopback, must run whatever else is on the path."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from verl_sglang_fast import portable
from verl_sglang_fast.portable.environment import portable_environment

HAS_RUN = "import sys; assert 'verl_sglang_fast.portable.loopback' in sys.modules"


def test_it_runs_beside_that_of_another_copy_of_this_package_and_the_users_own(tmp_path, monkeypatch):
    copy = shutil.copytree(Path(portable.__file__).with_name("site"), tmp_path / "verl_sglang_fast/portable/site")
    (theirs := tmp_path / "theirs").mkdir()
    (theirs / "sitecustomize.py").write_text("print('theirs')")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(copy), str(theirs)]), prepend=os.pathsep)
    done = subprocess.run([sys.executable, "-c", HAS_RUN], env=portable_environment("cpu"), capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"theirs\n"), done.stderr.decode()
