"""The package as users get it: from a wheel or a git URL, used outside the checkout."""

import shutil
import sys

import pytest

from tests.support.launchers import ROOT, launch
from tests.support.marks import sweep

pytestmark = pytest.mark.launch


@pytest.mark.parametrize("source", ["wheel", sweep("git")])
def test_the_installed_package_runs_the_demo_under_zero3(tmp_path, source):
    copy = tmp_path / "source"
    shutil.copytree(ROOT / "dist_tiedsave", copy / "dist_tiedsave", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        launch(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, copy)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Test"]):
            launch("git", *command, cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    site = tmp_path / "site"
    launch(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, requirement)
    assert (site / "dist_tiedsave/py.typed").exists() and (site / "bin/dist-tiedsave").exists()

    outside = {"cwd": shutil.copytree(ROOT / "examples", tmp_path / "work"), "PYTHONPATH": site}
    assert launch("python", "-c", "import dist_tiedsave; print(dist_tiedsave.__file__)", **outside).startswith(
        str(site)
    )
    output = launch(
        "torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2, "demo.py", **outside
    )
    assert "ZeRO-3 on 2 ranks" in output and "Every weight and the logits are equal." in output
