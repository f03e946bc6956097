#!/usr/bin/env bash
# Builds one stack of library versions: stacks/build.sh oldest .venv-oldest
# Then it installs this package as a user would, and fails if that changes the version of anything.
set -euo pipefail
cd "$(dirname "$0")/.."
pins="stacks/$1.txt"
folder="$PWD/$2"
python=$(sed -n 's/^# Python //p' "$pins")
torch=$(sed -n 's/^torch==//p' "$pins")

rm -rf "$folder"
if command -v micromamba > /dev/null; then
  # conda-forge's CPU builds are small, and pip's Linux wheels bring gigabytes of CUDA.
  micromamba create --quiet --yes --prefix "$folder" --channel conda-forge \
    "python=$python" "pytorch-cpu=$torch" pip $(grep '^numpy==' "$pins" || true) \
    $(sed -n 's/^# From conda-forge: //p' "$pins")
else
  "python$python" -m venv "$folder"
  "$folder/bin/python" -m pip install --quiet "torch==$torch" numpy setuptools wheel
fi
pip=("$folder/bin/python" -m pip)
"${pip[@]}" install --quiet --requirement "$pins" --requirement stacks/tools.txt

before=$("${pip[@]}" list --format=freeze)
"${pip[@]}" install --quiet ".[deepspeed,transformers,peft]"
if changed=$(grep --fixed-strings --line-regexp --invert-match --file=<("${pip[@]}" list --format=freeze) <<< "$before"); then
  echo "Installing dist-tiedsave replaced: $changed" >&2
  exit 1
fi
"${pip[@]}" install --quiet --no-deps --editable .
