# Crash-tests a program in eight shards. Copy this file to .github/workflows, and fill in your own
# set-up, check and workload. Set the repository variable BROWNOUT_GIT to brownout's git URL.
name: Crash test

on: pull_request

permissions:
  contents: read

jobs:
  record:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - run: cargo install --locked --git "$BROWNOUT_GIT" --root . brownout
        env:
          BROWNOUT_GIT: ${{ vars.BROWNOUT_GIT }}
      # Exit status 1 is a finding, which the shards will find again. Only status 2 means that
      # there is no usable recording.
      - run: |
          bin/brownout crash --setup ./tests/setup --check ./tests/check --max-states 2 --min-coverage 0 --evidence recording \
            -- ./tests/workload || [ $? = 1 ]
          tar -cf job.tar bin/brownout recording
      - uses: actions/upload-artifact@v5
        with:
          name: job
          path: job.tar

  shard:
    needs: record
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4, 5, 6, 7, 8]
    env:
      SHARD: ${{ matrix.shard }}
      SHARDS: ${{ strategy.job-total }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v6
        with:
          name: job
      # A finding (exit status 1) does not fail this step, because the merge gives the verdict.
      - run: |
          tar -xf job.tar
          bin/brownout crash --trace recording --max-states 200000 --shard "$SHARD/$SHARDS" --evidence "shard-$SHARD" || [ $? = 1 ]
          tar -cf "shard-$SHARD.tar" "shard-$SHARD"
      - uses: actions/upload-artifact@v5
        with:
          name: shard-${{ matrix.shard }}
          path: shard-${{ matrix.shard }}.tar

  merge:
    needs: shard
    # Run even if a shard job failed, so that the merge reports which shard is missing.
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    steps:
      # The merge needs the source tree, because it reruns the check to explain a failure.
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v6
        with:
          merge-multiple: true
      - run: |
          for archive in job.tar shard-*.tar; do tar -xf "$archive"; done
          bin/brownout merge shard-*/ --evidence evidence --html report.html --junit junit.xml
      - uses: actions/upload-artifact@v5
        if: ${{ !cancelled() }}
        with:
          name: report
          path: |
            report.html
            junit.xml
            evidence
