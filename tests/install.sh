#!/usr/bin/env bash
# Installs from a wheel, from the sdist and from a git URL, each into a new environment outside the
# checkout, and runs the README's example there. Usage: install.sh PYTHON TORCH_REQUIREMENT
set -euo pipefail
python=$1 torch=$2 root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH NUQ_BACKEND

"$python" -m venv tools
tools/bin/pip install --quiet build
tools/bin/python -m build --outdir dist "$root" >build.log 2>&1 || { cat build.log; exit 1; }

sed -n '/^```python$/,/^```$/p' "$root/README.md" | grep -v '^```' >example.py
cat >>example.py <<'PYTHON'
import pathlib, sys
folder = pathlib.Path(nuq.__file__).parent
assert folder.is_relative_to(sys.prefix) and (folder / "py.typed").is_file()
assert nuq.backend() != "reference"
print("backend:", nuq.backend())
PYTHON

for source in dist/*.whl dist/*.tar.gz "git+file://$root"; do
    echo "== $source"
    "$python" -m venv --clear env
    env/bin/pip install --quiet --no-compile "$torch"
    env/bin/pip install --quiet --no-compile "$source"
    env/bin/python -W error::RuntimeWarning example.py
done
