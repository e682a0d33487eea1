name: Full checks
on:
  schedule:
    - cron: "17 3 * * 0"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  full:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        # All of .ci/full but s3fs, fuse, nfs, smb, slurm and wheel, which need a privileged
        # container, and gpu-bundle, which needs a CUDA toolkit.
        part: [address, thread, kills, places, buckets, workers, huge, frameworks, packaging, pytorch, toolchains, by-file, ranks, bench, docs, fuzz]
    container:
      image: debian:12
      # MPI's ranks talk through shared memory.
      options: --shm-size=2g
    timeout-minutes: 180
    steps:
      - run: apt-get update -qq && apt-get install -y -qq --no-install-recommends git ca-certificates bzip2
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE" && bash .ci/full ${{ matrix.part }}
