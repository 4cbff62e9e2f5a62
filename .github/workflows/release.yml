name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { system: linux, runner: ubuntu-24.04 }
          - { system: windows, runner: windows-2025 }
          - { system: macos, runner: macos-15 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - if: matrix.system == 'linux'
        run: sudo apt-get update && sudo apt-get install -y libegl1 xvfb
      - if: matrix.system == 'windows'
        run: choco install nsis -y && echo 'C:\Program Files (x86)\NSIS' >> "$GITHUB_PATH"
      - run: packaging/build --out dist --system ${{ matrix.system }} --torch-index https://download.pytorch.org/whl

      - name: Install and smoke-test on Linux
        if: matrix.system == 'linux'
        run: |
          sudo apt-get install -y ./dist/*.deb
          xvfb-run uv run python packaging/smoke_test.py /usr/bin/timbrel
      - name: Install and smoke-test on Windows
        if: matrix.system == 'windows'
        shell: pwsh
        run: |
          Start-Process -Wait (Get-Item dist\*.exe) /S
          uv run python packaging/smoke_test.py "$env:LOCALAPPDATA\Programs\Timbrel\bin\timbrel.exe"
      - name: Unpack and smoke-test on macOS
        if: matrix.system == 'macos'
        run: |
          ditto -x -k dist/*.zip "$RUNNER_TEMP"
          uv run python packaging/smoke_test.py "$RUNNER_TEMP/Timbrel.app/Contents/MacOS/timbrel"

      - uses: actions/upload-artifact@v5
        with:
          name: ${{ matrix.system }}
          path: dist/timbrel*

  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v6
        with:
          merge-multiple: true
      - run: |
          sha256sum timbrel* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --generate-notes timbrel* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
