#!/usr/bin/env bash
# Tests the adapters within Megatron-Core and each release of torchtitan. Those need a newer Python
# and PyTorch than moefuse does, so they have an environment of their own, which borrows the library
# that was built for .venv.
set -euo pipefail
cd "$(dirname "$0")/.."
environment=$PWD/build/frameworks
bin=$environment/bin

[[ -x $bin/pip ]] || "${PYTHON:-python3.12}" -m venv "$environment"
"$bin/pip" install --quiet torch==2.16.0 megatron-core==0.21.0 numpy pytest hypothesis

package=$(mktemp -d)
trap 'rm -rf "$package"' EXIT
cp -r python/moefuse "$package"
cp -r .venv/lib/python*/site-packages/moefuse/lib "$package/moefuse"

PYTHONPATH=$package "$bin/pytest" tests/test_megatron*.py "$@"

# With only what their models import, and not the trainer's data loaders and loggers.
releases=(
  "torchtitan==0.3.0 spmd_types==0.2.3 tyro typeguard docstring_parser"
  "torchtitan==0.4.0 spmd_types==0.3.1 torch_remat==0.2.2"
  "torchtitan==0.5.0 spmd_types==0.3.1 torch_remat==0.2.2"
)
for release in "${releases[@]}"; do
  read -ra requirements <<<"$release"
  folder=$environment/${requirements[0]}
  [[ -d $folder ]] || "$bin/pip" install --quiet --no-deps --target "$folder" "${requirements[@]}"
  PYTHONPATH=$package:$folder "$bin/pytest" tests/test_torchtitan*.py "$@"
done
