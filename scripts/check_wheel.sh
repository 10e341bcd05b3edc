#!/usr/bin/env bash
# Checks what auditwheel does not. It needs binutils and cuobjdump. Usage: check_wheel.sh WHEEL
set -euo pipefail
wheel=$(realpath "$1") status=0
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
python3 -m zipfile --extract "$wheel" .

expect() {
    local found
    found=$(sort --unique --version-sort | xargs)
    if [ "$found" = "$2" ]; then
        echo "$1: ${found:-none}"
    else
        echo "FAILED. $1: expected ${2:-none}, found ${found:-none}"
        return 1
    fi
}

cpu=nuq_observers/libnuq_cpu.so cuda=nuq_observers/libnuq_cuda.so
find . -name '*.so*' -printf '%P\n' | expect "Libraries" "$cpu $cuda"
find ./*.dist-info/licenses -type f -printf '%f\n' | expect "Licences" "LICENSE NOTICE" || status=1
nm --dynamic --defined-only $cpu $cuda | awk 'NF == 3 && $3 !~ /^nuq_/ { print $3 }' |
    expect "Exports other than nuq_*" "" || status=1
readelf --dynamic $cpu $cuda | awk '/RPATH|RUNPATH/ { print $NF }' |
    expect "Search paths" "" || status=1
cuobjdump --list-elf $cuda | grep -o 'sm_[0-9]*' |
    expect "Machine code" "sm_75 sm_80 sm_90 sm_100 sm_120" || status=1
cuobjdump --list-ptx $cuda | grep -o 'sm_[0-9]*' | expect "PTX" "sm_90" || status=1
exit $status
