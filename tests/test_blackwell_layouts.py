"""Swizzled scales, tables of pointers, and FP8 blocks as MXFP8."""

import subprocess
import sys

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from moefuse import QuantizedTensor, pack_weights, quantize, to_mxfp8
from reference_microscaling import swizzle
from test_quantize import assert_same, formats, orientations, varied

microformats = pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
RAGGED = [1, 0, 127, 129, 44, 300, 0]


def by_lines(q):
    """A view of a matrix's scales as [lines, blocks], and how many of each are not padding."""
    lines, depth = q.shape[::-1] if q.columnwise else q.shape
    scales = q.scales.T if q.columnwise and q.format == "mxfp8" else q.scales
    return scales, lines, -(-depth // (32 if q.format == "mxfp8" else 16))


def poisoned(q):
    scales, lines, blocks = by_lines(q)
    scales[lines:] = scales[:, blocks:] = 0xFF
    return q


def expected_swizzle(q):
    scales, lines, blocks = by_lines(q)
    return swizzle(scales[:lines, :blocks].cpu())


def kernels_launched(call):
    call()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        call()
        torch.cuda.synchronize()
    events = profiler.events()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in events)


def test_the_reference_puts_known_scales_in_their_places():
    for line, block, offset in (1, 0, 16), (32, 0, 4), (0, 4, 512), (130, 5, 1569):
        scales = torch.zeros(256, 8, dtype=torch.uint8)
        scales[line, block] = 1
        assert swizzle(scales).nonzero().tolist() == [[offset]]


@microformats
@orientations
@pytest.mark.parametrize("shape", [(160, 96), (256, 256), (1, 32), (300, 672), (0, 32), (32, 0)])
def test_swizzling_turns_poisoned_padding_into_zeros(device, format, columnwise, shape):
    q = poisoned(quantize(varied(*shape).to(device), format, columnwise=columnwise))
    before, swizzled = q.scales.clone(), q.swizzled()
    assert_same(swizzled.scales.flatten(), expected_swizzle(q))
    assert swizzled.data.data_ptr() == q.data.data_ptr()
    assert_same(swizzled.dequantize(), q.dequantize())
    assert_same(q.scales, before)


@microformats
@orientations
def test_experts_are_swizzled_one_by_one(device, format, columnwise):
    def alone(matrices):
        tensors = [quantize(matrix, format, columnwise=columnwise) for matrix in matrices]
        return torch.cat([expected_swizzle(q) for q in tensors])

    stack = varied(3, 160, 96).to(device)
    swizzled = quantize(stack, format, columnwise=columnwise).swizzled()
    assert_same(swizzled.scales.flatten(), alone(stack))

    x = varied(sum(RAGGED) + 200, 160).to(device)
    q = quantize(x, format, counts=torch.tensor(RAGGED, device=device), columnwise=columnwise)
    expected = alone(x[: sum(RAGGED)].split(RAGGED))
    q.scales[len(expected) :] = 0xFF
    assert_same(q.swizzled().scales[: len(expected)], expected)
    assert not q.swizzled().scales[len(expected) :].any()
    assert_same(q.swizzled().dequantize(), q.dequantize())


@microformats
def test_a_tensor_never_misreports_its_layout(device, format):
    x = varied(160, 96).to(device)
    q = quantize(x, format)
    swizzled = q.swizzled()
    pack_weights([q])
    again = quantize(swizzled.dequantize(), format)
    assert [t.is_swizzled for t in (q, swizzled, again)] == [False, True, False]
    for same in (swizzled.swizzled(), swizzled.detach(), swizzled.to("cpu")):
        assert same.is_swizzled
        assert_same(same.scales, swizzled.scales)
    for tensor in (q, swizzled, again):
        torch.testing.assert_close(tensor.dequantize(), q.dequantize())


@microformats
@orientations
@pytest.mark.parametrize("swizzled", [(), (0, 1, 2), (1,)], ids=["none", "all", "some"])
@pytest.mark.parametrize("shape", [(160, 96), (0, 96)])
def test_packing(device, format, columnwise, swizzled, shape):
    plain = [
        poisoned(quantize(w, format, columnwise=columnwise)) for w in varied(3, *shape).to(device)
    ]
    weights = [q.swizzled() if index in swizzled else q for index, q in enumerate(plain)]
    data_ptrs, scale_ptrs, buffer = pack_weights(weights)
    stride = {"mxfp8": 1024, "nvfp4": 1536 if columnwise else 2048}[format] if shape[0] else 0
    assert data_ptrs.tolist() == [q.data.data_ptr() for q in weights]
    if stride:
        assert scale_ptrs.tolist() == [buffer.data_ptr() + index * stride for index in range(3)]
    assert scale_ptrs.data_ptr() == data_ptrs.data_ptr() + 3 * 8
    assert (data_ptrs.dtype, data_ptrs.device, len(buffer)) == (
        torch.int64,
        buffer.device,
        3 * stride,
    )
    assert_same(buffer, torch.cat([expected_swizzle(q) for q in plain]))


def test_packing_no_weights_and_very_many(device):
    assert [tensor.numel() for tensor in pack_weights([])] == [0, 0, 0]
    weights = [quantize(w, "mxfp8") for w in varied(300, 32, 32).to(device)]
    data_ptrs, scale_ptrs, buffer = pack_weights(weights)
    assert data_ptrs.tolist() == [q.data.data_ptr() for q in weights]
    assert scale_ptrs[-1] == buffer.data_ptr() + 299 * 512
    assert_same(buffer[-512:], expected_swizzle(weights[-1]))


def expected_broadcast(q):
    """Of an FP8 matrix."""
    lines = q.shape[1] if q.columnwise else q.shape[0]
    exponents = (q.scales.cpu().view(torch.int32) >> 23).to(torch.uint8)
    if q.format == "fp8_1x128":
        return swizzle(exponents[:, :lines].T.repeat_interleave(4, 1))
    exponents = exponents[:, : -(-q.data.shape[1] // 128)]
    return swizzle(exponents.repeat_interleave(128, 0).repeat_interleave(4, 1))


@formats
@orientations
@pytest.mark.parametrize("shape", [(256, 384), (1, 1), (131, 203), (700, 96), (0, 32)])
def test_a_broadcast_keeps_every_value(device, format, columnwise, shape):
    x = varied(*shape).to(device)
    x[1:3] *= 1e-37  # which gives the subnormal scale
    q = quantize(x, format, columnwise=columnwise)
    q.scales[q.scales == 0] = 0.3  # padding
    result = to_mxfp8(q)
    assert (result.format, result.is_swizzled) == ("mxfp8", True)
    assert result.data.data_ptr() == q.data.data_ptr()
    assert_same(result.scales.flatten(), expected_broadcast(q))
    assert_same(result.dequantize(), q.dequantize())


def test_a_broadcast_keeps_an_infinity_in_sight(device):
    x = varied(8, 128).to(device)
    x[3, 5] = torch.inf
    assert to_mxfp8(quantize(x, "fp8_1x128")).dequantize().isnan().any(1).nonzero().tolist() == [
        [3]
    ]


def assorted(count, device):
    return [
        quantize(
            varied(*[2] * (index % 5 == 0), 37 * index % 300, 8 + index).to(device),
            ("fp8_1x128", "fp8_128x128")[index % 2],
            columnwise=index % 3 == 0,
        )
        for index in range(count)
    ]


def test_a_list_is_broadcast_as_its_tensors_are(device):
    tensors = assorted(131, device)
    tensors[7] = quantize(varied(200, 64).to(device), "fp8_1x128", counts=[70, 100])
    for q, result in zip(tensors, to_mxfp8(tensors), strict=True):
        assert_same(result.scales, to_mxfp8(q).scales)
        assert_same(result.dequantize().flatten(), q.dequantize().flatten())
    assert to_mxfp8([]) == []


@pytest.mark.large
def test_how_many_launches_they_take(gpu):
    tensors = [q for q in assorted(140, gpu) if q.data.numel()]
    weights = [quantize(w, "nvfp4") for w in varied(256, 32, 32).to(gpu)]
    torch.use_deterministic_algorithms(False)  # which fills each new tensor by a kernel
    try:
        assert kernels_launched(lambda: to_mxfp8(tensors[:128])) == 1
        assert kernels_launched(lambda: to_mxfp8(tensors[:129])) == 2
        assert kernels_launched(lambda: pack_weights(weights)) == 1
    finally:
        torch.use_deterministic_algorithms(True, warn_only=True)


def assert_broadcast_by_experts(result, x, counts, format, columnwise):
    groups = x[: sum(counts)].split(counts)
    alone = [expected_broadcast(quantize(rows, format, columnwise=columnwise)) for rows in groups]
    expected = torch.cat(alone)
    assert_same(result.scales[: len(expected)], expected)
    assert not result.scales[len(expected) :].any()
    q = quantize(x, format, counts=counts, columnwise=columnwise)
    assert_same(result.dequantize(), q.dequantize())


@formats
@orientations
@pytest.mark.parametrize("counts", [RAGGED, [0, 0], [1] * 70, [129] * 5])
@pytest.mark.parametrize("spare", [0, 200])
def test_a_grouped_broadcast(device, format, columnwise, counts, spare):
    x = varied(sum(counts) + spare, 200).to(device)
    q = quantize(x, format, counts=torch.tensor(counts, device=device), columnwise=columnwise)
    assert_broadcast_by_experts(to_mxfp8(q), x, counts, format, columnwise)


@formats
@orientations
def test_a_graph_broadcasts_by_changed_counts(gpu, format, columnwise):
    x, counts = varied(1024, 200).to(gpu), torch.tensor([256] * 4, device=gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = to_mxfp8(quantize(x, format, counts=counts, columnwise=columnwise))
    for changed in ([129, 129, 129, 637], [0, 1024, 0, 0], [1, 0, 127, 300], [0] * 4):
        counts.copy_(torch.tensor(changed))
        graph.replay()
        assert_broadcast_by_experts(result, x, changed, format, columnwise)


@pytest.mark.parametrize("scale", [0.3, 0.0, -2.0, 2.0**-128, float("inf")])
def test_a_scale_that_is_no_power_of_two_is_refused(device, scale):
    q = quantize(varied(200, 200).to(device), "fp8_128x128")
    checkpoint = QuantizedTensor(q.data, q.scales, q.format)
    assert_same(to_mxfp8(checkpoint).scales, to_mxfp8(q).scales)
    checkpoint.scales[1, 1] = scale
    with pytest.raises(ValueError, match="scales: expected powers of two, got "):
        to_mxfp8(checkpoint)


@pytest.mark.large
def test_a_false_promise_of_powers_of_two_ends_in_an_assertion(gpu):
    program = (
        "import torch, moefuse; q = moefuse.quantize(torch.ones(8, 8).cuda(), 'fp8_128x128');"
        "q.scales.fill_(0.75); moefuse.to_mxfp8(q); torch.cuda.synchronize()"
    )
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.returncode != 0
    assert "scales: expected powers of two, got 0.75" in ended.stdout


X = torch.ones(32, 32)
MX, FP8 = quantize(X, "mxfp8"), quantize(X, "fp8_1x128")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: FP8.swizzled(), ValueError, "expected MXFP8 or NVFP4, .* see to_mxfp8"),
        (lambda: to_mxfp8(MX), ValueError, "tensor: expected an FP8 block format, got mxfp8"),
        (lambda: to_mxfp8(X), TypeError, "expected a list of QuantizedTensor, got Tensor"),
        (
            lambda: to_mxfp8([FP8, quantize(X, "fp8_1x128", power_of_two=False)]),
            ValueError,
            r"tensors\[1\]: expected scales that are powers of two, got FP32 scales",
        ),
        (
            lambda: pack_weights([MX, quantize(torch.ones(64, 32), "mxfp8")]),
            ValueError,
            r"weights\[1\]: expected shape \[32, 32\], as weights\[0\], got \[64, 32\]",
        ),
        (lambda: pack_weights([MX, quantize(X, "nvfp4")]), ValueError, "expected format mxfp8"),
        (
            lambda: pack_weights([MX, quantize(X, "mxfp8", columnwise=True)]),
            ValueError,
            "expected columnwise False",
        ),
        (lambda: pack_weights([FP8]), ValueError, "expected an MXFP8 or NVFP4 matrix"),
        (lambda: pack_weights([MX, X]), TypeError, r"weights\[1\]: expected a QuantizedTensor"),
        (lambda: pack_weights([MX._with(data=MX.data.T)]), ValueError, "expected contiguous data"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
