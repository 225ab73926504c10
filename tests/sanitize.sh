#!/usr/bin/env bash
# Runs the numerical GPU tests under compute-sanitizer: with the tools named, or with all three.
set -euo pipefail
cd "$(dirname "$0")"

# The caching allocator would hide an overrun inside one of its own large blocks.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1

(($#)) || set -- memcheck racecheck synccheck
for tool; do
  # Host backtraces keep Python frames alive, and autograd then copies the gradients they hold.
  compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kns=moefuse \
    --show-backtrace device \
    "${PYTHON:-python3}" -m pytest -q -k "cuda and not graph" -m "not large" \
    test_exact.py test_rows.py test_accuracy.py test_determinism.py test_main_grad.py \
    test_weights.py test_quantize.py test_quantize_microscaled.py test_blackwell_layouts.py \
    test_microscaling.py test_moe.py test_few_rows.py test_exchange.py test_fp8.py \
    test_recipes.py test_quantized_weights.py
done
