#!/bin/sh
# What the families' commands share. They source it, and go on in the sample's directory.
# shellcheck disable=SC2034
set -eu
top=$(cd .. && pwd)
brownout=$top/target/release/brownout harness=$top/target/release/examples/harness examples=$top/examples
cd "$BROWNOUT_DIR"

report() { echo "$1 $2" >>"$BROWNOUT_METRICS"; }

# Runs a command, shows its output only if it fails, and reports its time.
timed() {
  started=$(date +%s%N)
  "$@" >log 2>&1 || { cat log; exit 1; }
  elapsed=$(($(date +%s%N) - started))
  report run_ns $elapsed
}

# Reports a metric from report.json: its name, and a jq expression over the counts.
count() { report "$1" "$(jq -e ".counts | $2 | floor" report.json)"; }

crash() { timed "$brownout" crash --seed 1 --json report.json --scratch . "$@"; }

# Runs a function once for each core, all at once, with the core's number.
on_all_cores() {
  jobs=
  for core in $(seq "$(nproc)"); do
    "$1" "$core" &
    jobs="$jobs $!"
  done
  for job in $jobs; do wait "$job" || return; done
}

# SQL that commits this many transactions, and acknowledges each.
transactions() {
  echo "PRAGMA synchronous = EXTRA;"
  seq "$1" | sed "s/.*/INSERT INTO orders VALUES (&, 'tea'); SELECT 'committed &';/"
}

# Has one guest try images of $FS.
fuzz() {
  XDG_CACHE_HOME=$top/target/cache "$brownout" fs fuzz "$FS" --kernel "$BROWNOUT_TEST_KERNEL" --accel tcg --images 100 --seed 1 --json report.json "$@"
  count run_ns .fuzz_ns
  count done_count .images_count
}
