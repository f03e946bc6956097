"""Changes a checkpoint's file as a tool would that also mends the manifest, so that only the values are wrong."""

import json
import zlib
from pathlib import Path

import torch


class Touch:
    """Unpickling one in full makes a file."""

    def __deepcopy__(self, memo):
        return self

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def edit_manifest(folder, change):
    manifest = json.loads((folder / "tiedsave.json").read_text())
    manifest.pop("checksums", None)
    change(manifest)
    (folder / "tiedsave.json").write_text(json.dumps(manifest))


def rewrite(folder, name, change):
    """`change` alters the file's values in place. If it is no function, it replaces them, or as bytes the file."""
    path, is_json = folder / name, name.endswith(".json")
    values = change
    if callable(change):
        values = json.loads(path.read_text()) if is_json else torch.load(path, weights_only=False)
        change(values)
    if isinstance(values, bytes):
        path.write_bytes(values)
    elif is_json:
        path.write_text(json.dumps(values, indent=2) + "\n")
    else:
        torch.save(values, path)
    entry = {"size": path.stat().st_size, "crc32": zlib.crc32(path.read_bytes())}
    edit_manifest(folder, lambda manifest: manifest["files"][name].update(entry))


def put(*keys, value):
    """A change that sets `values[keys[0]][keys[1]]...`."""

    def change(values):
        for key in keys[:-1]:
            values = values[key]
        values[keys[-1]] = value

    return change


def drop(*keys):
    def change(values):
        for key in keys[:-1]:
            values = values[key]
        del values[keys[-1]]

    return change
