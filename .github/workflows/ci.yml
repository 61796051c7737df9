name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  gates:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    # The tests need root on Debian, with FUSE, loop devices and namespaces.
    container:
      image: rust:1.95-bookworm
      options: --privileged --init --volume /dev:/dev
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # For actionlint.
      - uses: actions/setup-go@v6
        with:
          go-version: stable
          cache: false
      - run: git config --system --add safe.directory "$PWD"
      - run: .ci/run
