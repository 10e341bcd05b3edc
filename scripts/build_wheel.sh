#!/usr/bin/env bash
# Builds the manylinux wheel into dist/, with the tools of `make wheel`. Usage: build_wheel.sh TOOLS
set -euo pipefail
tools=$(realpath "$1")
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
rm -f dist/*.whl

# The caller's flags, such as -march=native, must not reach a wheel for other machines.
# Without its built-in specs, conda's GCC writes its own folder into each library's search path.
env -i PATH="$tools/bin:/usr/bin:/bin" NUQ_CUDA=ON NUQ_WERROR=ON CUDA_HOME="$tools" \
    CXX="$tools/bin/x86_64-conda-linux-gnu-g++" \
    python -m build --wheel --no-isolation --outdir "$work/built" -Cbuild-dir="$tools/kernels" \
    -Ccmake.define.CMAKE_SHARED_LINKER_FLAGS=-specs=builtin.specs

export PATH=$tools/bin:$PATH
auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --wheel-dir "$work/tagged" "$work"/built/*.whl
scripts/check_wheel.sh "$work"/tagged/*.whl
mkdir -p dist
mv "$work"/tagged/*.whl dist
du -h dist/*.whl
