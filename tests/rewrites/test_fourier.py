import numpy as np
import pytest

from support.rewriting import arg, assert_rewrites, assert_unchanged
from tensorweld.ir import ops
from tensorweld.ir.types import C128

SHAPES = [((3, 2048), 1), ((2, 33, 64), 2), ((6, 12, 64), 3), ((2, 34, 63), 2)]


def signal(kind, shape):
    x, rng = arg(f"{kind}{list(shape)}"), np.random.default_rng(0)
    real, imag = rng.normal(size=(2, *shape))
    return x, {x: real + 1j * imag if x.dtype.is_complex else real}


@pytest.mark.parametrize(("shape", "rank"), SHAPES)
def test_real_signals_take_half_a_spectrum(shape, rank):
    x, inputs = signal("f64", shape)
    spectrum = ops.Fft(ops.Convert(x, C128), "FFT", shape[-rank:])
    assert_rewrites("fft_of_real", spectrum, native=True, inputs=inputs)
    z, inputs = signal("c128", shape)
    real = ops.Real(ops.Fft(z, "IFFT", shape[-rank:]))
    assert_rewrites("real_of_ifft", real, native=True, inputs=inputs)


def test_a_short_length_or_a_result_that_is_read_whole_stays_complex():
    short = ops.Convert(arg("f64[2049,3]"), C128)
    assert_unchanged("fft_of_real", ops.Fft(short, "FFT", (3,)), native=True)
    inverse = ops.Fft(arg("c128[3,2048]"), "IFFT", (2048,))
    assert_unchanged("real_of_ifft", [ops.Real(inverse), ops.Imag(inverse)], native=True)
