"""Only hosts/, hooks/ and the readers of stock's files know a front end's name or files. This reads the source."""

import ast
import re
from pathlib import Path

import pytest

import dist_tiedsave
from dist_tiedsave import hosts

PACKAGE = Path(dist_tiedsave.__file__).parent
MAY_KNOW = ("hosts/", "hooks/", "foreign/")
# The Checkpointer is its own adapter, and may take its own record.
OWN_RECORDS = {"training/checkpointer.py": "dist_tiedsave.hosts.checkpointer"}
# These two front ends have the names of their libraries, whose versions are checked.
LIBRARY_NAMES = {"accelerate", "deepspeed"}
NAMES_LIBRARIES = ("compat/", "cli/doctor/versions.py")

NAMES = {front_end.name for front_end in hosts.FRONT_ENDS}
FILES = re.compile(
    r"random_states_|rng_state[_.(*\\]|trainer_state|training_args|custom_checkpoint|dl_state_dict"
    r"|(optimizer|scheduler|scaler|sampler)\S*\.\(?(pt|bin)|^checkpoint[-_]($|[*(\\])|^global_step($|[*\\])"
)


def code_strings(tree):
    """All strings but docstrings and the sentences of messages."""
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        is_string = isinstance(node, ast.Constant) and isinstance(node.value, str)
        if is_string and id(node) not in docstrings and " " not in node.value:
            yield node.value


def leaks(file, source):
    tree = ast.parse(source)
    names = NAMES - LIBRARY_NAMES if file.startswith(NAMES_LIBRARIES) else NAMES
    # Every front end's progress file has this key.
    found = [text for text in code_strings(tree) if text in names or (FILES.search(text) and text != "global_step")]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("dist_tiedsave.hosts"):
            is_one_record = node.module not in ("dist_tiedsave.hosts", OWN_RECORDS.get(file))
            found += [a.name for a in node.names if is_one_record or a.name.lower() in NAMES - {Path(file).stem}]
        elif isinstance(node, ast.Attribute) and node.attr.lower() in NAMES and ast.unparse(node.value) == "hosts":
            found.append(node.attr)
    return found


def test_no_other_code_names_a_front_end_or_its_files():
    files = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    found = {file: leaks(file, path.read_text()) for file, path in files.items() if not file.startswith(MAY_KNOW)}
    assert len(found) > 100
    assert {file: texts for file, texts in found.items() if texts} == {}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('if state.front_end == "trainer": pass', ["trainer"]),
        ('path / f"random_states_{rank}.pkl"', ["random_states_"]),
        (r're.compile(r"scheduler(_\d+)?\.(bin|pt)")', [r"scheduler(_\d+)?\.(bin|pt)"]),
        ('Series(folder, "checkpoint-")', ["checkpoint-"]),
        ("from dist_tiedsave.hosts.trainer import TRAINER_STATE", ["TRAINER_STATE"]),
        ("from dist_tiedsave.hosts import ACCELERATE", ["ACCELERATE"]),
        ("front_end is hosts.TRAINER", ["TRAINER"]),
        ('"""trainer_state.json"""\nfrom dist_tiedsave.hosts import has_role', []),
    ],
)
def test_the_scan_finds_each_kind_of_leak(source, expected):
    found = leaks("storage/example.py", source)
    assert found == expected
