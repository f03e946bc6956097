"""Only storage/ makes file-system calls on a checkpoint, or knows its store. This reads the source to see that."""

import ast
import graphlib
from pathlib import Path

import pytest

import dist_tiedsave

PACKAGE = Path(dist_tiedsave.__file__).parent
FILES = sorted(path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py"))
PACKAGES = sorted({file.split("/")[0] for file in FILES} - {"storage"})

# Path's methods that touch the file system. Those that str, tensors or modules have too are left out.
PATH_METHODS = {
    *("exists", "is_file", "is_dir", "is_symlink", "stat", "lstat", "resolve", "readlink", "samefile"),
    *("iterdir", "glob", "rglob", "open", "read_text", "read_bytes", "write_text", "write_bytes"),
    *("mkdir", "rmdir", "unlink", "touch", "chmod", "symlink_to", "hardlink_to"),
}
FILE_MODULES = {"builtins.open", "io.open", "io.FileIO", "os", "shutil", "fcntl", "glob", "tempfile", "mmap.mmap"}
# What those modules have that touches no checkpoint. A temporary folder is a scratch space of the process's own.
HARMLESS = {
    *("os.environ", "os.fspath", "os.PathLike", "os.fsencode", "os.strerror", "os.path.abspath", "os.path.join"),
    *("os.getpid", "os.getppid", "os._exit", "os.register_at_fork", "os.dup", "os.dup2", "os.close"),
    *("os.sched_getaffinity", "os.cpu_count", "tempfile.TemporaryDirectory"),
}
# Other libraries' functions that open a path, with the place of that argument. It must come from `real_path`.
FOREIGN = {
    "torch.load": 0,
    "torch.save": 1,
    "torch.from_file": 0,
    "zipfile.ZipFile": 0,
    "zipfile.is_zipfile": 0,
    "safetensors.safe_open": 0,
    "safetensors.torch.load_file": 0,
    "safetensors.torch.save_file": 1,
}

# The calls that each file may make all the same, and why. None stands for any.
EXCEPTIONS = {
    "cli/doctor/scratch.py": (None, "It probes the file system itself, in a scratch folder, and reads /proc."),
    "cli/main.py": ({"os.open", "os.devnull", "os.O_WRONLY"}, "It sends the output to /dev/null after a broken pipe."),
    "cli/run.py": (None, "It starts a command, and keeps a temporary folder for it."),
    "hooks/automatic/relay.py": ({"os.kill"}, "It passes a signal on."),
    "hooks/automatic/settings.py": (None, "A process leaves a sign in the temporary folder of `run`."),
    "hooks/automatic/startup/sitecustomize.py": ({"os.path.dirname"}, "It takes itself out of sys.path."),
    "compat/safetensors.py": ({"safetensors.safe_open"}, "Its caller gives it a real path."),
    "engines/offload.py": ({"tempfile.NamedTemporaryFile", "torch.from_file"}, "A scratch file for offloaded weights."),
    "foreign/archives.py": ({"zipfile.ZipFile"}, "It reads from memory that storage/ has mapped."),
    "foreign/dcp.py": ({"torch.load"}, "It reads from memory that storage/ has mapped."),
    "training/state/stateful.py": ({"torch.load", "torch.save"}, "They work on bytes in memory."),
    "transfer/cpu_memory.py": ({"mmap.mmap"}, "It maps anonymous memory."),
}

# What only storage/ may name or import.
STORE_NAMES = {"in_bucket", "BucketPath", "BucketStore", "BUCKETS", "FileSystemStore", "store_for", "file_system_for"}
STORE_MODULES = [f"dist_tiedsave.storage.stores.{name}" for name in ("buckets", "file_system", "registry", "urls")]


def imported_names(tree):
    names = {"open": "builtins.open"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                root = alias.name.split(".")[0]
                names[alias.asname or root] = alias.name if alias.asname else root
        elif isinstance(node, ast.ImportFrom):
            names |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    return names


def full_name(node, names):
    """Such as `os.path.isdir`, for something that was imported. Otherwise None."""
    if isinstance(node, ast.Attribute):
        owner = full_name(node.value, names)
        return owner and f"{owner}.{node.attr}"
    return names.get(node.id) if isinstance(node, ast.Name) else None


def is_within(name, prefixes):
    return any(name == prefix or name.startswith(f"{prefix}.") for prefix in prefixes)


def file_system_calls(source):
    """Each as (line, name). A method that is passed and not called, as in `lead(path.is_file)`, counts too."""
    tree = ast.parse(source)
    names = imported_names(tree)
    owners = {node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    annotations = {
        inner
        for node in ast.walk(tree)
        for field in ("annotation", "returns")
        if (annotation := getattr(node, field, None))
        for inner in ast.walk(annotation)
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and (name := full_name(node.func, names)) in FOREIGN:
            if not any("real_path" in ast.unparse(path) for path in node.args[FOREIGN[name] :][:1]):
                yield node.lineno, name
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "rename":
            yield node.lineno, "Path.rename"  # only where it is called, since the doctor has a field of that name
        elif node in owners or node in annotations:
            continue
        elif (name := full_name(node, names)) and not name.startswith("pathlib."):
            if is_within(name, FILE_MODULES) and not is_within(name, HARMLESS):
                yield node.lineno, name
        elif isinstance(node, ast.Attribute) and node.attr in PATH_METHODS:
            yield node.lineno, f"Path.{node.attr}"


@pytest.mark.parametrize("package", PACKAGES)
def test_no_file_system_call_stands_outside_storage(package):
    found = []
    for file in FILES:
        allowed, _ = EXCEPTIONS.get(file, (set(), ""))
        if file.split("/")[0] == package and allowed is not None:
            calls = sorted(file_system_calls((PACKAGE / file).read_text()))
            found += [f"{file}:{line} {name}" for line, name in calls if name not in allowed]
    assert not found, "Use storage.disk, or disk.real_path for another library:\n" + "\n".join(found)


@pytest.mark.parametrize("file", EXCEPTIONS)
def test_each_exception_is_still_needed(file):
    allowed, _ = EXCEPTIONS[file]
    made = {name for _, name in file_system_calls((PACKAGE / file).read_text())}
    assert made and made >= (allowed or set())


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("open(path)", ["builtins.open"]),
        ("(folder / name).parent.mkdir()", ["Path.mkdir"]),
        ("lead(path.is_file)", ["Path.is_file"]),
        ("import os.path\nos.path.isdir(path)", ["os.path.isdir"]),
        ("from shutil import rmtree as remove\nremove(path)", ["shutil.rmtree"]),
        ("import torch\ntorch.save(value, path)", ["torch.save"]),
        ("import torch\ntorch.save(value, disk.real_path(path))", []),
        ("from dist_tiedsave.storage import disk\ndisk.exists(path)", []),
        ("import os\nos.environ.get('RANK')", []),
    ],
)
def test_the_scan_finds_a_call_however_it_is_spelled(source, expected):
    assert [name for _, name in file_system_calls(source)] == expected


def imported_modules(source):
    """Wherever the import stands: at the top, in a function or under TYPE_CHECKING. `from a import b` gives both."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def knowledge_of_stores(source):
    """The names and imports by which code could tell a bucket from a file system, other than by the store's traits."""
    nodes, imported = list(ast.walk(ast.parse(source))), list(imported_modules(source))
    words = {getattr(node, field, None) for node in nodes for field in ("id", "attr", "name")}
    modules = {module for module in STORE_MODULES if any(is_within(name, [module]) for name in imported)}
    return sorted(words & STORE_NAMES | modules)


def test_no_code_outside_storage_knows_which_store_it_has():
    outside = [file for file in FILES if not file.startswith("storage/")]
    found = {file: names for file in outside if (names := knowledge_of_stores((PACKAGE / file).read_text()))}
    assert not found, "Use an operation that works on any store, or read disk.traits(path)."


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("disk.urls.in_bucket(path)", ["in_bucket"]),
        ("isinstance(path, BucketPath)", ["BucketPath"]),
        ("from dist_tiedsave.storage.disk import store_for as pick", ["store_for"]),
        ("def f():\n from dist_tiedsave.storage.stores import buckets", ["dist_tiedsave.storage.stores.buckets"]),
        ("import dist_tiedsave.storage.stores.buckets.aws", ["dist_tiedsave.storage.stores.buckets"]),
        ("disk.traits(path).has_real_paths", []),
    ],
)
def test_the_scan_finds_a_question_about_the_store_however_it_is_asked(source, expected):
    assert knowledge_of_stores(source) == expected


def test_the_modules_of_storage_import_each_other_in_no_cycle():
    files = {f"dist_tiedsave.{file[:-3].replace('/', '.')}": file for file in FILES if file.startswith("storage/")}
    graph = {name: files.keys() & set(imported_modules((PACKAGE / file).read_text())) for name, file in files.items()}
    assert "dist_tiedsave.storage.stores.buckets.bucket_store" in graph["dist_tiedsave.storage.stores.registry"]
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which names the modules
