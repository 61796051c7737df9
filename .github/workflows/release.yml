name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: The tag is the version
        run: |
          version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
          [[ $GITHUB_REF_NAME == "v$version" ]] || { echo "the tag is $GITHUB_REF_NAME, and Cargo.toml says $version"; exit 1; }
      - name: The minimum Rust version builds it
        run: |
          minimum=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install --profile minimal "$minimum"
          cargo "+$minimum" check --locked --workspace --all-features
      - name: Licences, bans and sources
        run: |
          cargo install --locked cargo-deny@0.19.0
          cargo deny --locked check --deny warnings licenses bans sources
      - name: The crates build as they are packaged
        run: cargo package --locked --workspace

  packages:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    # The binary needs a C library as new as the one that it was linked with, so that is Debian 12's.
    container:
      image: rust:1.95-bookworm
      options: --init
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: git config --system --add safe.directory "$PWD"
      - run: packaging/deb dist
        env:
          DEBFULLNAME: ${{ vars.DEBFULLNAME }}
          DEBEMAIL: ${{ vars.DEBEMAIL }}
      - name: Try both packages as an ordinary user
        run: |
          useradd --create-home user
          dpkg -i dist/*.deb
          runuser -u user -- packaging/try /usr/bin/brownout
          dpkg -r brownout
          tar -xzf dist/*.tar.gz -C /usr/local --strip-components 1
          runuser -u user -- packaging/try /usr/local/bin/brownout
      - uses: actions/upload-artifact@v5
        with:
          name: ${{ matrix.runner }}
          path: dist
          if-no-files-found: error

  static:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    container:
      image: rust:1.95-bookworm
      options: --init
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: git config --system --add safe.directory "$PWD"
      # The LGPL requires the source of the glibc that is linked in, and the archive keeps only its newest version.
      - name: Update glibc, and fetch its source
        run: |
          sed -i 's/^Types: deb$/Types: deb deb-src/' /etc/apt/sources.list.d/debian.sources
          apt-get update -qq
          apt-get install -y -qq libc6-dev python3
          version=$(dpkg-query -W -f '${source:Version}' libc6-dev)
          mkdir dist glibc
          (cd glibc && apt-get source --download-only "glibc=$version")
          tar -cf "dist/glibc-source-for-$(uname -m).tar" glibc
      - run: packaging/static dist
      - uses: actions/upload-artifact@v5
        with:
          name: static-${{ matrix.runner }}
          path: dist
          if-no-files-found: error

  # These run as an ordinary user, on another distribution than the one that built the binary.
  try-static:
    needs: static
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v6
        with:
          name: static-${{ matrix.runner }}
          path: dist
      - name: Try the wheel with pip and with uvx
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install dist/*.whl uv
          packaging/try "$RUNNER_TEMP/venv/bin/brownout"
          "$RUNNER_TEMP/venv/bin/uvx" --from dist/*.whl brownout demo
      - run: sha256sum -- *.tar.gz >SHA256SUMS
        working-directory: dist
      - name: Try the action, which installs the tarball
        uses: ./
        with:
          release: dist
          args: crash --setup 'echo old > f' --read 'cat f' -- sh -ec 'echo new > t; sync t; mv t f; sync .; echo saved'
      - run: packaging/try "$(command -v brownout)"

  # PyPI must first be told to trust this workflow. Then set the repository variable PUBLISH_TO_PYPI to true.
  pypi:
    if: ${{ vars.PUBLISH_TO_PYPI == 'true' }}
    needs: attach
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v6
        with:
          pattern: static-*
          merge-multiple: true
      - run: mkdir dist && mv ./*.whl dist
      - uses: pypa/gh-action-pypi-publish@release/v1

  publish:
    needs: [checks, packages, try-static]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # They were built in `checks`, so no build script need run beside the token.
      - run: cargo publish --locked --workspace --no-verify
        env:
          CARGO_REGISTRY_TOKEN: ${{ secrets.CARGO_REGISTRY_TOKEN }}

  attach:
    needs: [checks, packages, try-static]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v6
        with:
          # This leaves out the reports that the action kept.
          pattern: "*ubuntu-*"
          merge-multiple: true
      - run: |
          # An asset's name may not keep the tilde of a prerelease's package.
          for deb in *.deb; do
            [[ $deb != *'~'* ]] || mv "$deb" "${deb/'~'/.}"
          done
          sha256sum -- *.deb *.tar.gz *.whl *.tar >SHA256SUMS
          prerelease=false
          [[ $GITHUB_REF_NAME != *-* ]] || prerelease=true
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes --prerelease="$prerelease" ./*
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
