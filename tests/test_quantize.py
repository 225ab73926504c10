"""moefuse.quantize, byte for byte against its definition, and its tensors in files."""

import io
import pickle
from pathlib import Path

import pytest
import torch

import moefuse
import reference_fp8
from moefuse import QuantizedTensor, quantize

formats = pytest.mark.parametrize("format", ["fp8_1x128", "fp8_128x128"])
orientations = pytest.mark.parametrize("columnwise", [False, True], ids=["rows", "columns"])
scale_kinds = pytest.mark.parametrize("power_of_two", [True, False], ids=["2^k", "fp32"])
types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])


def varied(*shape, dtype=torch.bfloat16):
    """With magnitudes that differ from row to row and column to column."""
    generator = torch.Generator().manual_seed(0)
    rows, columns = (
        torch.randn(size, generator=generator).mul(1.5).exp()
        for size in ((*shape[:-1], 1), shape[-1])
    )
    return (torch.randn(shape, generator=generator) * rows * columns / 16).to(dtype)


def assert_same(actual, expected):
    if expected.dtype == torch.float8_e4m3fn:
        actual, expected = actual.view(torch.uint8), expected.view(torch.uint8)
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def assert_as_defined(x, device, format, columnwise=False, power_of_two=True):
    q = quantize(x.to(device), format, columnwise=columnwise, power_of_two=power_of_two)
    data, scales = reference_fp8.stored(x, format, columnwise, power_of_two)
    assert_same(q.data, data)
    assert_same(q.scales, scales)
    values = reference_fp8.rounded(x.T if columnwise else x, format, power_of_two).float()
    assert_same(q.dequantize(), values.T if columnwise else values)


@formats
@orientations
@scale_kinds
@types
def test_any_shape(device, format, columnwise, power_of_two, dtype):
    for shape in [(256, 384), (1, 1), (1, 136), (131, 8), (70, 203), (1100, 48), (640, 2880)]:
        assert_as_defined(varied(*shape, dtype=dtype), device, format, columnwise, power_of_two)


@pytest.mark.parametrize(
    ("values", "power_of_two", "scale", "codes"),
    [
        ([3, -1, 0.1], True, 2.0**-7, "7c f0 55"),
        ([3, -1, 0.1], False, float.fromhex("0x1.b6db6ep-8"), "7e f1 57"),
        ([500, 1, -0.3], True, 2.0, "78 30 a2"),
        ([500, 1, -0.3], False, float.fromhex("0x1.1db6dap0"), "7e 36 a9"),
        ([448, 17, 19], False, 1.0, "7e 58 5a"),
        ([1e-38], True, 2.0**-127, "3e"),
        ([1e-38], False, 2.0**-128, "46"),
        ([0], True, 1.0, "00"),
    ],
)
def test_known_blocks(device, values, power_of_two, scale, codes):
    x = torch.tensor([values], dtype=torch.float32, device=device)
    q = quantize(x, "fp8_1x128", power_of_two=power_of_two)
    assert q.scales.tolist() == [[scale, 0, 0, 0]]
    assert bytes(q.data.view(torch.uint8)[0].tolist()).hex(" ") == codes


def test_every_16_bit_value_is_cast_as_ml_dtypes_does(device, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    values = values[values.abs() <= 448]
    x = torch.stack([values, torch.full_like(values, 448)], dim=1)  # which makes every scale 1
    assert_same(quantize(x.to(device), "fp8_1x128").data, reference_fp8.cast(x.float()))


@formats
@orientations
@scale_kinds
@types
def test_the_ends_of_the_range(device, format, columnwise, power_of_two, dtype):
    limits, x = torch.finfo(dtype), varied(128, 128, dtype=torch.float32)
    x /= x.abs().max()
    for largest in (0.0, 1e-36, limits.tiny, limits.tiny / 16, limits.max):
        assert_as_defined((x * largest).to(dtype), device, format, columnwise, power_of_two)


@formats
@orientations
@types
def test_a_nan_stays_in_its_element_and_an_infinity_shows(device, format, columnwise, dtype):
    x = varied(256, 256, dtype=dtype)
    x[3, 5], x[200, 130] = torch.nan, -torch.inf
    assert_as_defined(x, device, format, columnwise)
    is_nan = quantize(x.to(device), format, columnwise=columnwise).dequantize().isnan()
    assert is_nan[:128].nonzero().tolist() == [[3, 5]]
    assert is_nan[200, 130]


@formats
@orientations
@pytest.mark.parametrize("columns", [256, 72, 203])
@pytest.mark.parametrize(
    "counts",
    [
        [1, 0, 127, 129, 44, 528, 3, 1201, 0],
        [128, 256],
        [0, 0],
        [1] * 70,
        [257] * 9,  # the most pairs of blocks for these rows
        [31, 33, 62, 63, 255, 256, 287, 289, 511, 513],  # lines that end around a sector's edge
    ],
)
def test_blocks_begin_anew_with_each_expert(device, format, columnwise, columns, counts):
    live = sum(counts)
    x = varied(live + 131, columns)
    x[live:] = torch.nan
    on_device = torch.tensor(counts, device=device)
    q = quantize(x.to(device), format, counts=on_device, columnwise=columnwise)
    on_device.zero_()  # it has its own

    groups = x[:live].split(counts)
    arrays = zip(*(reference_fp8.stored(rows, format, columnwise) for rows in groups), strict=True)
    for actual, expected in zip((q.data, q.scales), arrays, strict=True):
        expected = torch.cat([array.flatten().view(torch.uint8) for array in expected])
        actual = actual.flatten().view(torch.uint8)
        assert_same(actual[: len(expected)], expected)
        assert not actual[len(expected) :].any()
    alone = [quantize(rows, format, columnwise=columnwise).dequantize() for rows in groups]
    assert_same(q.dequantize(), torch.cat([*alone, torch.zeros(131, columns)]))


@orientations
def test_leading_dimensions_are_rows_or_a_stack(device, columnwise):
    x = varied(2, 3, 130, 72).to(device)
    lines = quantize(x, "fp8_1x128", columnwise=columnwise)
    flat = quantize(x.view(-1, 72), "fp8_1x128", columnwise=columnwise)
    assert_same(lines.scales, flat.scales)
    assert_same(lines.dequantize(), flat.dequantize().view(x.shape))

    stack = quantize(x, "fp8_128x128", columnwise=columnwise)
    last = quantize(x[1, 2], "fp8_128x128", columnwise=columnwise)
    assert_same(stack.data[1, 2], last.data)
    assert_same(stack.scales[1, 2], last.scales)
    assert_same(stack.dequantize()[1, 2], last.dequantize())


@formats
@orientations
@pytest.mark.parametrize("counts", [None, [100, 30]])
def test_any_strides(device, format, columnwise, counts):
    x = varied(272, 272).to(device)
    for view in (
        x.T,
        x[:131].T.contiguous().T,
        x[:, 1:137],
        x[::2, ::2],
        x[:1].expand(136, -1),
        x[:, :1],
    ):
        q, clean = (
            quantize(tensor, format, counts=counts, columnwise=columnwise)
            for tensor in (view, view.clone(memory_format=torch.contiguous_format))
        )
        assert_same(q.data, clean.data)
        assert_same(q.scales, clean.scales)


@formats
@orientations
def test_an_empty_tensor(device, format, columnwise):
    for counts in (None, [0, 0]):
        q = quantize(torch.ones(0, 32, device=device), format, counts=counts, columnwise=columnwise)
        assert q.dequantize().shape == (0, 32)


def test_a_graph_follows_changed_counts(gpu):
    x, counts = varied(512, 256).to(gpu), torch.tensor([256, 256], device=gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = quantize(x, "fp8_1x128", counts=counts, columnwise=True)
    counts.copy_(torch.tensor([3, 400]))
    graph.replay()
    expected = quantize(x, "fp8_1x128", counts=[3, 400], columnwise=True)
    assert_same(captured.data, expected.data)
    assert_same(captured.scales, expected.scales)


def test_it_compiles(device):
    def there_and_back(x, counts):
        return quantize(x, "fp8_1x128", counts=counts, columnwise=True).dequantize()

    compiled = torch.compile(there_and_back, fullgraph=True, backend="aot_eager", dynamic=True)
    for rows in (200, 333):
        inputs = varied(rows, 64).to(device), torch.tensor([70, 130], device=device)
        assert_same(compiled(*inputs), there_and_back(*inputs))


@formats
@orientations
@pytest.mark.parametrize("counts", [None, [100, 30]])
def test_saving_and_loading(device, format, columnwise, counts):
    x = varied(136, 160).to(device).requires_grad_()
    q, file = quantize(x, format, counts=counts, columnwise=columnwise), io.BytesIO()
    torch.save({"weight": q}, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=True, map_location="cpu")["weight"]
    assert (loaded.format, loaded.columnwise, loaded.source) == (format, columnwise, None)
    assert_same(loaded.dequantize(), q.dequantize())
    assert_same(loaded.to(device).dequantize(), q.dequantize())


def test_files_of_format_version_1():
    stored = torch.load(Path(__file__).parent / "data" / "quantized_v1.pt", weights_only=True)
    assert len(stored) == 8
    for q, values in stored:
        assert_same(q.dequantize(), values.float())


def test_a_later_format_version_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(moefuse.quantized, "FORMAT_VERSION", 3)
        file = pickle.dumps(quantize(torch.ones(8, 8), "fp8_1x128"))
    with pytest.raises(ValueError, match="expected format version 2 or earlier, got 3"):
        pickle.loads(file)


DATA = torch.zeros(130, 256).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quantize(torch.ones(8, 8), "fp8"), ValueError, "format: expected fp8_1x128 or"),
        (lambda: quantize([1.0], "fp8_1x128"), TypeError, "x: expected a tensor, got list"),
        (
            lambda: quantize(torch.ones(8), "fp8_128x128"),
            ValueError,
            r"x: expected shape \[\.\.\., R, C\]",
        ),
        (lambda: quantize(torch.ones(8, 8).double(), "fp8_1x128"), TypeError, "x: .* got float64"),
        (
            lambda: quantize(torch.ones(8, 8), "fp8_1x128", counts=[5, 4]),
            ValueError,
            "sum of at most 8",
        ),
        (
            lambda: QuantizedTensor(DATA.float(), torch.ones(2, 2), "fp8_128x128"),
            TypeError,
            "data: expected torch.float8_e4m3fn",
        ),
        (
            lambda: QuantizedTensor(DATA, torch.ones(1, 2), "fp8_128x128"),
            ValueError,
            r"scales: expected shape \[2, 4\]",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
