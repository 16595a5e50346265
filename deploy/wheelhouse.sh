#!/bin/sh
# Collect Blindsum and all that it needs as wheels, at the versions of constraints.txt.
#
#   TORCH_BUILD      cpu (the default); any, the build that pip's own index has; or none, which
#                    collects only what a coordinator needs
#   TORCH_INDEX_URL  an index of PyTorch's CPU builds, unless the wheel is in deploy/wheels
#   PYTHON           the interpreter that the wheels are for (python3)
set -eu

fail() {
    echo "Error: $*" >&2
    exit 2
}

[ $# -eq 1 ] || fail "Name one new folder, as in: deploy/wheelhouse.sh wheelhouse"
mkdir -p -- "$1"
out=$(cd -- "$1" && pwd)
# The whole folder gets installed, so it must not hold two versions of anything.
[ -z "$(ls -A "$out")" ] || fail "$1 is not empty. Name a new folder."
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
torch=$(grep '^torch==' constraints.txt)
project=.

case ${TORCH_BUILD:-cpu} in
cpu)
    torch="$torch+cpu"
    "$python" -m pip download --no-deps --dest "$out" --find-links deploy/wheels \
        ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "$torch" ||
        fail "Could not get $torch. Set TORCH_INDEX_URL to the CPU index in PyTorch's install" \
            "guide, or put the wheel in deploy/wheels, or set TORCH_BUILD=any for a larger build."
    ;;
any) ;;
none) project=./server torch= ;;
*) fail "TORCH_BUILD is cpu, any or none, not $TORCH_BUILD." ;;
esac

"$python" -m pip wheel --wheel-dir "$out" --find-links "$out" --constraint constraints.txt \
    "${project}[postgres]" ${torch:+"$torch"}
cd "$out"
sha256sum -- *.whl >SHA256SUMS
