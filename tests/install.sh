#!/usr/bin/env bash
# Installs into new environments outside the checkout, and runs the README's examples there.
#   install.sh PYTHON TORCH_REQUIREMENT              from the sdist and from a git URL
#   install.sh PYTHON TORCH_REQUIREMENT WHEEL TOOLS  with no compiler, on the glibc of `make wheel`
set -euo pipefail
python=$1 torch=$2 root=$(cd "$(dirname "$0")/.." && pwd)
wheel=${3:+$(realpath "$3")} tools=${4:+$(realpath "$4")}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH NUQ_BACKEND

sed -n '/^```python$/,/^```$/p' "$root/README.md" | grep -v '^```' >example.py
cp "$root/tests/installed.py" .
"$python" -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --sdist --outdir . "$root" >build.log 2>&1 || { cat build.log; exit 1; }
sdist=$(echo "$work"/*.tar.gz)

new_environment() {
    "$1" -m venv --clear env
    env/bin/pip install --quiet --no-compile "$torch"
}

# Its arguments run in a file system that has glibc 2.28 and this folder, and nothing else.
bare() {
    "$tools/bin/bwrap" --ro-bind "$tools/x86_64-conda-linux-gnu/sysroot/lib64" /lib64 \
        --dev /dev --proc /proc --tmpfs /tmp --bind "$work" "$work" --chdir "$work" --clearenv \
        --setenv HOME "$work" --setenv PATH "$work/env/bin" \
        --setenv LD_LIBRARY_PATH "$work/python/lib" "$@"
}

if [ -z "$wheel" ]; then
    for source in "$sdist" "git+file://$root"; do
        echo "== $source"
        new_environment "$python"
        env/bin/pip install --quiet --no-compile "$source"
        env/bin/python installed.py native
    done
    exit
fi

# The machine's own Python may need a newer glibc.
version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
CONDA_OVERRIDE_GLIBC=2.28 micromamba create --yes --quiet --prefix "$work/python" \
    --override-channels --channel conda-forge "python=$version" libstdcxx
new_environment python/bin/python
# There is no network inside, so the dependencies and the build tools are fetched here.
cp "$wheel" .
wheel=$(basename "$wheel")
env/bin/pip install --quiet --no-compile "./$wheel"
env/bin/pip uninstall --quiet --yes nuq-observers
env/bin/pip download --quiet --dest offline scikit-build-core cmake ninja
bare python -c 'import os; assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.28"'

# Falling back to the reference also shows that a build finds no compiler.
echo "== The sdist, with no compiler"
bare pip install --quiet --no-compile --no-index --find-links offline "$sdist"
bare python installed.py reference
bare pip uninstall --quiet --yes nuq-observers

echo "== $wheel, with no compiler"
bare pip install --quiet --no-compile --no-index "./$wheel"
bare python installed.py wheel
