"""A checkpoint moves between stacks of library versions. `make test-stack` names the other stack's Python."""

import json
import os
import sys

import pytest

from tests.support.launchers import launch

pytestmark = pytest.mark.skipif("TIEDSAVE_OTHER_PYTHON" not in os.environ, reason="run by `make test-stack`")


def on(python, *arguments):
    return json.loads(launch(python, "-m", "tests.support.across_stacks", *arguments).splitlines()[-1])


def test_each_stack_resumes_the_others_checkpoints(tmp_path):
    other = os.path.abspath(os.environ["TIEDSAVE_OTHER_PYTHON"])
    ours = on(sys.executable, "--save", tmp_path / "ours")
    theirs = on(other, "--save", tmp_path / "theirs", "--resume", tmp_path / "ours")
    back = on(sys.executable, "--resume", tmp_path / "theirs")
    assert theirs["torch"] != ours["torch"]
    for front_end in ("accelerate", "trainer"):
        assert theirs["resumed"][front_end] == pytest.approx(ours["unbroken"][front_end], abs=1e-4)
        assert back["resumed"][front_end] == pytest.approx(theirs["unbroken"][front_end], abs=1e-4)
