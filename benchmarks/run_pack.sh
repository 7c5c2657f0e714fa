#!/usr/bin/env bash
# Runs cutile's GPU tests, benchmarks and sweep from a folder that `make pack` wrote. It needs no compiler or network.
#
#   pack/run                             the race, the tests, the sweep, the host's benchmarks, and the tests that fault
#   pack/run race|tests|sweep|host|faults   one part; further words go to it, as in: pack/run race attention
#   pack/run python ...                  Python, with the pack's source and kernels
#
# Each part stops after LIMIT seconds (540), and what it has written stays. PYTHON chooses the interpreter, and OUT the
# folder for the logs, results.jsonl and its chart (by default pack/results).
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
export PYTHONPATH=$work/source:$work/site${PYTHONPATH:+:$PYTHONPATH} CUTILE_CACHE_DIR=$work/cache PYTHONUNBUFFERED=1
cd "$work/source"

limit=${LIMIT:-540}
limited() { timeout --kill-after=5 "$limit" "$python" "$@"; }

race() {
  local status=0
  limited -m benchmarks.race --out "$out/results.jsonl" --seconds $((limit - 10)) "$@" || status=1
  "$python" -m benchmarks.chart "$out/results.jsonl" >/dev/null || status=1
  return $status
}
tests() { limited -m pytest -m "gpu and not faults_gpu" -q --tb=short "$@"; }
sweep() { limited -m benchmarks.sweep "$@"; }
host() { limited -m pytest benchmarks/test_host.py -q --tb=short --benchmark-quiet "$@"; }
faults() { limited -m pytest -m faults_gpu -q --tb=short "$@"; }
python() { limited "$@"; }

case "${1:-all}" in
  all) parts=(race tests sweep host faults) ;;
  race | tests | sweep | host | faults | python) parts=("$1") ;;
  *) echo "usage: $0 [race|tests|sweep|host|faults|python] [ARGUMENT...]" >&2 && exit 2 ;;
esac
"$python" -c 'from cutile.runtime import driver; print("on", driver.hopper(0).name)'
status=0
for part in "${parts[@]}"; do
  "$part" "${@:2}" 2>&1 | tee -a "$out/$part.log" || status=1
done
exit $status
