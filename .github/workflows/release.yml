# NOT YET RUN. `make lint` checks this file with actionlint, and nothing more has been tried.
#
# A maintainer starts it by hand. It builds the sdist and the wheels and keeps them as artifacts.
# It uploads them to PyPI only if it runs on a tag with `publish` ticked, and PyPI has been told to
# trust this workflow and the environment `pypi`.
name: Release

on:
  workflow_dispatch:
    inputs:
      cpu-index:
        description: The URL of PyTorch's index of CPU builds, on which the wheels are tried
        type: string
        required: true
      publish:
        description: Upload to PyPI
        type: boolean
        default: false

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz

  wheels:
    strategy:
      fail-fast: false
      matrix:
        arch: [x86_64, aarch64]
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
    runs-on: ${{ matrix.arch == 'aarch64' && 'ubuntu-24.04-arm' || 'ubuntu-24.04' }}
    env:
      ARCH: ${{ matrix.arch }}
      PYTHON: ${{ matrix.python }}
    steps:
      - uses: actions/checkout@v5
      - run: pipx run 'cibuildwheel==4.*' --only "cp${PYTHON/./}-manylinux_$ARCH" --output-dir dist
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      # The adapters were compiled against the CUDA builds, and cibuildwheel has tried one of those.
      - name: Try the wheel on the CPU builds
        if: matrix.python == '3.12'
        run: python release/check_wheel.py dist/*.whl
        env:
          PIP_EXTRA_INDEX_URL: ${{ inputs.cpu-index }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}-${{ matrix.arch }}
          path: dist/*.whl

  publish:
    if: inputs.publish && github.ref_type == 'tag'
    needs: [sdist, wheels]
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - uses: pypa/gh-action-pypi-publish@release/v1
