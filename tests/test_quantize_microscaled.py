"""moefuse.quantize to MXFP8 and NVFP4, byte for byte against their definitions."""

import io
from pathlib import Path

import pytest
import torch

import reference_microscaling as reference
from moefuse import QuantizedTensor, quantize
from moefuse._formats import FORMATS
from test_quantize import assert_same, types, varied

# format, columnwise and hadamard
KINDS = [(format, way, False) for format in reference.BLOCKS for way in (False, True)]
KINDS += [("nvfp4", True, True), ("nvfp4_16x16", True, True)]
kinds = pytest.mark.parametrize("kind", KINDS, ids=str)


def quantize_as(kind, x, **options):
    return quantize(x, kind[0], columnwise=kind[1], hadamard=kind[2], **options)


def bytes_of(tensor):
    return tensor.flatten().view(torch.uint8).cpu()


def assert_as_defined(x, device, kind):
    format, columnwise, hadamard = kind
    q = quantize_as(kind, x.to(device))
    data, scales, amax = reference.stored(x, *kind)
    assert_same(q.scales, scales)
    assert_same(q.data.view(torch.uint8), data)
    if format != "mxfp8":
        assert_same(q.amax, amax)

    values = reference.lines_of(x.T if columnwise else x, format, hadamard).values
    if hadamard:
        values = (values.unflatten(1, (-1, 16)) @ reference.HADAMARD.T).flatten(1)
    values = (values.T[: len(x)] if columnwise else values).float()
    # MXFP8 is exact. NVFP4 has two roundings in its tensor scale, which may be subnormal.
    noise = 1e-41 + 1e-14 * amax.item() * hadamard  # of the reference's sums that cancel
    tolerances = {"rtol": 0, "atol": 0} if format == "mxfp8" else {"rtol": 3e-7, "atol": noise}
    torch.testing.assert_close(q.dequantize().cpu(), values, **tolerances)


def coarse(*shape, dtype):
    """With few enough bits that FP32 holds every sum of the Hadamard transform."""
    x = varied(*shape, dtype=torch.float32).bfloat16()
    return torch.where(x.abs() < x.abs().max() / 1024, 0, x).to(dtype)


@kinds
@types
def test_any_rows_and_whole_blocks_of_columns(device, kind, dtype):
    shapes = [(256, 384), (1, 32), (160, 96), (131, 160), (1100, 64), (300, 2880)]
    for shape in shapes + [(17, 16), (70, 208)] * (kind[0] != "mxfp8"):
        assert_as_defined((coarse if kind[2] else varied)(*shape, dtype=dtype), device, kind)


@pytest.mark.parametrize(
    ("values", "scale", "codes"),
    [
        ([3, -1, 0.1], 120, "7c f0 55"),
        ([500, 1, -0.3], 128, "78 30 a2"),
        ([448, 17, 19], 127, "7e 58 5a"),
        ([1e-38], 0, "3e"),
        ([0], 0, "00"),
    ],
)
def test_known_blocks_of_mxfp8(device, values, scale, codes):
    q = quantize(reference.padded(torch.tensor([values]).float(), 1, 32).to(device), "mxfp8")
    assert q.scales[0].tolist() == [scale, 0, 0, 0]
    assert bytes(bytes_of(q.data)[: len(values)].tolist()).hex(" ") == codes


def test_a_known_row_of_nvfp4(device):
    blocks = [6, -3, 0.25, 0.75, 1.25, 2.5, 5, -0.1], [1, 0.5, -0.3, 0.1], [0], [1e-4, 5e-5]
    x = torch.tensor([value for block in blocks for value in [*block, *[0] * (16 - len(block))]])
    q = quantize(x.to(device), "nvfp4")
    assert bytes(q.scales[0].tolist()).hex(" ") == "7e 69 00 04"
    codes = [bytes(block.tolist()).rstrip(b"\0").hex(" ") for block in q.data.view(4, 8)]
    assert codes == ["d7 20 42 86", "57 1c", "", "57"]
    assert q.amax.item() == 6


def test_the_hadamard_transform_of_ones(device):
    q = quantize(torch.ones(16, 16, device=device), "nvfp4", columnwise=True, hadamard=True)
    untransformed = QuantizedTensor(q.data, q.scales, "nvfp4", columnwise=True, amax=q.amax)
    expected = torch.tensor([-1.0, 0, 1, 0, 1, 0, -1, 0, 1, 2, 1, 0, 1, 0, 1, -2])
    torch.testing.assert_close(untransformed.dequantize()[:, 3].cpu(), expected)


@pytest.mark.parametrize(("format", "largest"), [("mxfp8", 448), ("nvfp4", 6)])
def test_every_16_bit_value_is_cast_as_ml_dtypes_does(device, dtype, format, largest):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    x = reference.padded(values[values.abs() <= largest][:, None], 1, 32)
    x[:, 1] = largest
    assert_as_defined(x, device, (format, False, False))


@kinds
@types
def test_the_ends_of_the_range(device, kind, dtype):
    limits, x = torch.finfo(dtype), coarse(128, 128, dtype=torch.float32)
    x /= 2 ** x.abs().max().log2().ceil()
    ends = (
        [0.0, 2.0**-100] if kind[2] else [0.0, 1e-36, limits.tiny, limits.tiny / 16, limits.max / 2]
    )
    for largest in ends:
        assert_as_defined((x * largest).to(dtype), device, kind)


@kinds
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_divergence_shows_in_its_own_expert_only(device, kind, value):
    x = varied(256, 256).to(device)
    clean = quantize_as(kind, x, counts=[100, 156]).dequantize()
    x[200, 130] = value
    values = quantize_as(kind, x, counts=[100, 156]).dequantize()
    assert not values[200, 130].isfinite()
    assert_same(values[:100], clean[:100])


@kinds
@pytest.mark.parametrize("columns", [256, 96])
@pytest.mark.parametrize(
    "counts", [[1, 0, 127, 129, 44, 528, 3, 401, 0], [128, 256], [0, 0], [1] * 70, [65] * 9]
)
def test_blocks_begin_anew_with_each_expert(device, kind, columns, counts):
    live = sum(counts)
    x = coarse(live + 131, columns, dtype=torch.bfloat16)
    x[live:] = torch.nan
    q = quantize_as(kind, x.to(device), counts=torch.tensor(counts, device=device))

    groups = x[:live].split(counts)
    data, scales, amax = zip(*(reference.stored(rows, *kind) for rows in groups), strict=True)
    for actual, arrays in ((q.data, data), (q.scales, scales)):
        expected = torch.cat([array.flatten() for array in arrays])
        assert_same(bytes_of(actual)[: len(expected)], expected)
        assert not bytes_of(actual)[len(expected) :].any()
    if kind[0] != "mxfp8":
        assert_same(q.amax, torch.stack(amax))
    alone = [quantize_as(kind, rows).dequantize() for rows in groups]
    assert_same(q.dequantize(), torch.cat([*alone, torch.zeros(131, columns)]))


@kinds
def test_leading_dimensions_are_a_stack(device, kind):
    x = varied(2, 3, 130, 96).to(device)
    stack, last = quantize_as(kind, x), quantize_as(kind, x[1, 2])
    assert_same(stack.data[1, 2], last.data)
    assert_same(stack.scales[1, 2], last.scales)
    assert_same(stack.dequantize()[1, 2], last.dequantize())


@kinds
def test_any_strides(device, kind):
    x = varied(288, 288).to(device)
    for view in (x.T, x[:131].T.contiguous().T, x[:, 1:129], x[::2, :256:2], x[:1].expand(40, -1)):
        q, clean = (
            quantize_as(kind, tensor)
            for tensor in (view, view.clone(memory_format=torch.contiguous_format))
        )
        assert_same(q.data, clean.data)
        assert_same(q.scales, clean.scales)


@kinds
@pytest.mark.parametrize("counts", [None, [0, 0]])
def test_an_empty_tensor(device, kind, counts):
    q = quantize_as(kind, torch.ones(0, 32, device=device), counts=counts)
    assert q.dequantize().shape == q.swizzled().dequantize().shape == (0, 32)
    assert q.amax is None or not q.amax.any()


@pytest.mark.parametrize("columnwise", [False, True])
def test_stochastic_rounding_is_unbiased_and_independent(device, columnwise):
    values = torch.tensor(
        [6, 0.1, -0.4, 0.6, 1.2, -1.9, 2.5, 3.1, -4.5, 5.9, 0, 0.5, 1.5, -3, 4, 2]
    )
    lower = torch.tensor([6, 0, 0, 0.5, 1, 1.5, 2, 3, 4, 4, 0, 0.5, 1.5, 3, 4, 2])
    gaps = torch.tensor([2, 0.5, 0.5, 0.5, 0.5, 0.5, 1, 1, 2, 2, 0.5, 0.5, 0.5, 1, 2, 1])
    x = values.repeat(512, 32).to(device)
    torch.manual_seed(0)
    q = quantize(x.T if columnwise else x, "nvfp4", columnwise=columnwise, stochastic_rounding=True)
    rounded = (q.dequantize().T if columnwise else q.dequantize()).cpu().reshape(512, 32, 16)
    assert (rounded * values >= 0).all()
    went_up = (rounded.abs() - lower) / gaps
    assert (went_up - went_up.round()).abs().max() < 1e-5
    went_up, odds = went_up.round(), (values.abs() - lower) / gaps
    assert ((went_up == 0) | (went_up == 1) & (odds > 0)).all()
    # Five standard errors of 16,384 draws.
    torch.testing.assert_close(went_up.mean((0, 1)), odds, rtol=0, atol=5 * 0.5 / 128)

    draws = went_up[..., 1:10]
    others = draws[1:, 1:, :1], draws[:-1, :-1, :1]  # of the next line, and of the run before
    together = torch.cat([draws[:-1, 1:], *others], dim=2).flatten(0, 1)
    assert (torch.corrcoef(together.T) - torch.eye(11)).abs().max() < 5 / 128


def test_stochastic_rounding_follows_the_seed_and_spares_the_scales(device):
    x = varied(200, 64).to(device)

    def draw(seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        return quantize(x, "nvfp4", stochastic_rounding=True)

    first, second = draw(1), draw()
    assert not torch.equal(first.data, second.data)
    assert not torch.equal(first.data, draw(2).data)
    assert torch.equal(first.data, draw(1).data)
    assert torch.equal(first.scales, quantize(x, "nvfp4").scales)


@pytest.mark.parametrize("columnwise", [False, True])
def test_one_key_gives_the_same_bytes_on_the_cpu_and_the_gpu(gpu, columnwise):
    def on(device):
        x, counts, key = (
            coarse(1, 500, 160, dtype=torch.bfloat16),
            torch.tensor([70, 0, 400]),
            torch.tensor([2**61 + 5]),
        )
        settings = FORMATS.index("nvfp4"), columnwise, True, columnwise
        return torch.ops.moefuse.quantize([x.to(device)], counts, key.to(device), *settings)

    for actual, expected in zip(on(gpu), on("cpu"), strict=True):
        assert_same(actual, expected)


@kinds
def test_a_graph_follows_changed_counts(gpu, kind):
    x, counts = varied(512, 256).to(gpu), torch.tensor([256, 256], device=gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = quantize_as(kind, x, counts=counts).swizzled()
    for changed in ([256, 256], [3, 400], [0, 0]):
        counts.copy_(torch.tensor(changed))
        graph.replay()
        expected = quantize_as(kind, x, counts=changed).swizzled()
        assert_same(captured.data, expected.data)
        assert_same(captured.scales, expected.scales)


def test_a_graph_rounds_anew_in_each_replay(gpu):
    x, graph = varied(200, 64).to(gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        q = quantize(x, "nvfp4", stochastic_rounding=True)

    def replay():
        graph.replay()
        return q.data.clone()

    torch.manual_seed(3)
    first, second = replay(), replay()
    torch.manual_seed(3)
    assert not torch.equal(first, second)
    assert torch.equal(first, replay())


@kinds
def test_it_compiles(device, kind):
    def there_and_back(x, counts):
        return quantize_as(kind, x, counts=counts).swizzled().dequantize()

    torch.compiler.reset()
    compiled = torch.compile(there_and_back, fullgraph=True, backend="aot_eager", dynamic=True)
    for rows in (200, 333):
        inputs = varied(rows, 64).to(device), torch.tensor([70, 130], device=device)
        assert_same(compiled(*inputs), there_and_back(*inputs))


@kinds
@pytest.mark.parametrize("counts", [None, [100, 30]])
def test_saving_and_loading(device, kind, counts):
    q, file = quantize_as(kind, varied(136, 160).to(device), counts=counts), io.BytesIO()
    torch.save([q, q.swizzled()], file)
    file.seek(0)
    plain, swizzled = torch.load(file, weights_only=True, map_location="cpu")
    assert (plain.is_swizzled, swizzled.is_swizzled) == (False, True)
    assert_same(plain.dequantize(), q.dequantize())
    assert_same(swizzled.to(device).dequantize(), q.dequantize())


def test_files_of_format_version_2():
    stored = torch.load(Path(__file__).parent / "data" / "quantized_v2.pt", weights_only=True)
    assert {q.format for q, _ in stored} == set(FORMATS)
    for q, values in stored:
        assert_same(q.dequantize(), values)


@pytest.mark.parametrize(("format", "size"), [("mxfp8", 32), ("nvfp4", 16)])
def test_a_checkpoint_has_typed_scales_without_padding(format, size):
    q = quantize(varied(3, 160, 96), format)
    data, scales = q.data, q.scales[:, :160, : 96 // size].clone().view(torch.float8_e8m0fnu)
    if format == "nvfp4":
        data, scales = data.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e4m3fn)
    assert_same(QuantizedTensor(data, scales, format, amax=q.amax).dequantize(), q.dequantize())


X = torch.ones(32, 32)
Q = quantize(X, "nvfp4")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quantize(X[:, :16], "mxfp8"), ValueError, "x: expected C .* of 32 .* got 16"),
        (lambda: quantize(X[:, :7], "nvfp4"), ValueError, "x: expected C .* of 16 .* got 7"),
        (lambda: quantize(X, "nvfp4", hadamard=True), ValueError, "hadamard: .* columnwise NVFP4"),
        (lambda: quantize(X, "mxfp8", stochastic_rounding=True), ValueError, "only for NVFP4"),
        (lambda: quantize(X, "mxfp8", power_of_two=False), ValueError, "only for an FP8 block"),
        (lambda: QuantizedTensor(Q.data, Q.scales, "nvfp4"), ValueError, "amax: expected a tensor"),
        (lambda: QuantizedTensor(Q.data, Q.scales, "mxfp8"), TypeError, "data: expected .*e4m3fn"),
        (lambda: Q._with(scales=Q.scales.float()), TypeError, "scales: expected torch.uint8 or"),
        (lambda: Q._with(amax=torch.ones(2)), ValueError, r"amax: expected shape \[\]"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
