#!/usr/bin/env bash
# Runs cutile's GPU tests, benchmarks and sweep from a folder that `make pack` wrote. It needs no compiler or network.
#
#   pack/run                     all three
#   pack/run tests|bench|sweep   one; further words go to pytest or the sweep, as in: pack/run bench -k attention
#
# PYTHON chooses the interpreter, and OUT the folder for the logs, benchmarks.json and its chart (by default pack/results).
set -euo pipefail
pack=$(cd "$(dirname "$0")" && pwd)
python=$(command -v "${PYTHON:-python3}")
out=$(realpath -m "${OUT:-$pack/results}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$out"

"$python" - "$pack" "$work" <<'UNPACK'
import lzma, pathlib, sys, tarfile, zipfile
pack, work = map(pathlib.Path, sys.argv[1:])
tarfile.open(pack / "cutile.tar.xz").extractall(work, filter="data")
(work / "cache/libcute_dsl_runtime.so").write_bytes(lzma.decompress((pack / "libcute_dsl_runtime.so.xz").read_bytes()))
for wheel in pack.glob("*.whl"):
    zipfile.ZipFile(wheel).extractall(work / "site")
UNPACK
export PYTHONPATH=$work/source:$work/site CUTILE_CACHE_DIR=$work/cache PYTHONUNBUFFERED=1
cd "$work/source"

"$python" -c 'from cutile.runtime import driver; print("on", driver.hopper(0).name)'
tests() { "$python" -m pytest -m gpu -q --tb=short "$@"; }
bench() {
  local status=0
  "$python" -m pytest benchmarks -q --tb=short --benchmark-quiet --benchmark-json "$out/benchmarks.json" "$@" || status=1
  "$python" -m benchmarks.chart "$out/benchmarks.json" || true # a run of the host's benchmarks alone has no chart
  return $status
}
sweep() { "$python" -m benchmarks.sweep "$@"; }

case "${1:-all}" in
  all) parts=(tests sweep bench) ;;
  tests | bench | sweep) parts=("$1") ;;
  *) echo "usage: $0 [tests|bench|sweep] [ARGUMENT...]" >&2 && exit 2 ;;
esac
status=0
for part in "${parts[@]}"; do
  "$part" "${@:2}" 2>&1 | tee "$out/$part.log" || status=1
done
exit $status
