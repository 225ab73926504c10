#!/usr/bin/env bash
# Runs an nvcc command that has -Xptxas=-v, and fails on what ptxas reports only as information:
# spilled registers, and the C75xx messages (serialised WGMMA, ignored setmaxnreg).
set -uo pipefail

if ! report=$("$@" 2>&1); then
  echo "$report" >&2
  exit 1
fi
if grep -B1 -E '\(C75[0-9]{2}\)|[1-9][0-9]* bytes spill' <<<"$report" | c++filt >&2; then
  echo "error: a kernel spills registers or lost its asynchronous WGMMA" >&2
  exit 1
fi
