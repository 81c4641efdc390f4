# Builds a release from a tag such as v0.1.0, and publishes it. Started by hand, it only builds.
# The repository's variables COORD_IMAGES and COORD_RELEASE_URL choose other places (docs/releasing.md).
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  IS_PUBLISHED: ${{ github.event_name == 'push' }}
  REPOSITORY: ${{ vars.COORD_IMAGES || format('ghcr.io/{0}', github.repository) }}
  RELEASE_URL: ${{ vars.COORD_RELEASE_URL || format('{0}/{1}/releases/download', github.server_url, github.repository) }}/${{ github.ref_name }}

jobs:
  tarball:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    # The build for Arm has never been tried, so it cannot hold back a release.
    continue-on-error: ${{ endsWith(matrix.runner, '-arm') }}
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
      - if: env.IS_PUBLISHED == 'true'
        run: make check-tag TAG="$GITHUB_REF_NAME"
      - run: make release-tarball
      - uses: actions/upload-artifact@v4
        with:
          name: package-${{ matrix.runner }}
          path: out/release/*

  windows:
    runs-on: windows-2025
    steps:
      # The fixtures must keep their line ends.
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: deploy/release/build.ps1
      - run: python -m pip install pytest
      - run: python -m pytest tests/windows/test_training.py
        env:
          COORD_TEST_BIN: ${{ github.workspace }}/out/windows
      - uses: actions/upload-artifact@v4
        with:
          name: package-windows
          path: out/release/*

  images:
    needs: [tarball, windows]
    strategy:
      matrix:
        image: [coordinator, agent-cpu, agent-cuda, agent-rocm]
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    env:
      IMAGES: ${{ matrix.image }}
    steps:
      - name: Make room for the GPU libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc /opt/hostedtoolcache
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          name: package-ubuntu-24.04
          path: out/release
      # A registry takes names in lower case only.
      - run: make release-images REPOSITORY="${REPOSITORY,,}"
      - if: env.IS_PUBLISHED == 'true'
        env:
          USER_NAME: ${{ vars.COORD_REGISTRY_USER || github.actor }}
          PASSWORD: ${{ secrets.COORD_REGISTRY_PASSWORD || (startsWith(env.REPOSITORY, 'ghcr.io/') && github.token) }}
        run: |
          docker login "${REPOSITORY%%/*}" --username "$USER_NAME" --password-stdin <<< "$PASSWORD"
          make push-images REPOSITORY="${REPOSITORY,,}"

  files:
    needs: images
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/download-artifact@v5
        with:
          pattern: package-*
          merge-multiple: true
          path: out/release
      - run: make release-files REPOSITORY="${REPOSITORY,,}"
      - uses: actions/upload-artifact@v4
        with:
          name: release
          path: out/release/*
      - if: env.IS_PUBLISHED == 'true'
        env:
          GH_TOKEN: ${{ github.token }}
        run: make publish-files
