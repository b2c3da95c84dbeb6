"""The kinds of array that calls accept or refuse: NumPy, DLPack, buffers and tensors."""

import array
import ctypes
import functools
import gc
import sys

import numpy as np
import pytest

import plait
from hosts.cluster import FORCED_TCP
from ranks import assert_usable, on_ranks

FLOAT8 = [f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


class OnlyDLPack:
    def __init__(self, x):
        self.x = x

    def __dlpack__(self, **options):
        return self.x.__dlpack__(**options)


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self.x.__dlpack__()


@pytest.mark.parametrize("wrap", [OnlyDLPack, OldDLPack])
def test_dlpack_arrays_are_used_in_place_and_released(wrap):
    @on_ranks(2)
    def _(world):
        for dtype in ("int16", "uint64", "float16", "float32", "complex128"):
            x = np.ones((2, 4), dtype)
            references = sys.getrefcount(x)
            world.all_reduce(wrap(x[:, 1::2]))
            assert x.tolist() == [[1, 2, 1, 2]] * 2
            assert sys.getrefcount(x) == references


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="needs DLPack 1.0")
def test_a_read_only_dlpack_array_is_only_an_input():
    @on_ranks(1)
    def _(world):
        frozen, x = OnlyDLPack(np.frombuffer(b"abc", np.uint8)), np.zeros(3, np.uint8)
        world.all_gather(x, frozen)
        assert x.tobytes() == b"abc"
        with pytest.raises(plait.ArgumentError, match="read-only"):
            world.all_gather(frozen, x)


def test_other_buffers_work():
    @on_ranks(2)
    def _(world):
        text = bytearray(5) if world.rank else b"hello"
        world.broadcast(text, 0)
        assert text == b"hello"
        numbers = (ctypes.c_double * 2)(1, 2) if world.rank else array.array("d", [1, 2])
        world.all_reduce(numbers)
        assert list(numbers) == [2, 4]


class Packed(ctypes.Structure):
    _layout_ = "ms"
    _pack_ = 1
    _fields_ = (("tag", ctypes.c_uint8), ("value", ctypes.c_uint32))


class Either(ctypes.Union):
    _fields_ = (("tag", ctypes.c_uint8), ("value", ctypes.c_uint32))


@pytest.mark.parametrize("kind", [Packed, Packed * 3, Either, Either * 3])
def test_ctypes_records_are_refused_and_their_bytes_can_be_moved(kind):
    @on_ranks(2)
    def _(world):
        records = kind()
        raw = np.frombuffer(records, np.uint8)
        raw[:] = world.rank + 1
        with pytest.raises(plait.ArgumentError, match=r"data (has items of|must be a NumPy)"):
            world.broadcast(records, 0)
        world.broadcast(raw, 0)
        assert bytes(records) == b"\1" * ctypes.sizeof(kind)


def test_an_input_may_repeat_its_elements():
    @on_ranks(2)
    def _(world):
        x = np.empty(6, np.int64)
        world.all_gather(x, np.broadcast_to(np.int64(world.rank), 3))
        assert x.tolist() == [0, 0, 0, 1, 1, 1]


def test_ml_dtypes_arrays_work():
    ml_dtypes = pytest.importorskip("ml_dtypes")

    @on_ranks(2)
    def _(world):
        for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2"):
            x = plait.init().empty(4, getattr(ml_dtypes, name))
            x[:] = 1
            world.all_reduce(x[::2])
            assert x.tolist() == [2, 1, 2, 1]
            got = world.broadcast(None if world.rank else x, key=name, is_source=world.rank == 0)
            assert (got.dtype, got.tolist()) == (x.dtype, x.tolist())


def test_empty_has_its_shape_and_type_and_outlives_the_context():
    @on_ranks(2)
    def _(world):
        context = plait.init()
        for shape in (5, (), (0, 3), [2, 3], np.int64(4)):
            x = context.empty(shape, "int16")
            assert (x.shape, x.dtype, x.flags.writeable) == (np.empty(shape).shape, np.int16, True)
        view = context.empty((300, 1000), float)[100:]
        gc.collect()
        view[:] = 1
        world.all_reduce(view)
        context.close()
        view += 1
        assert (view == 3).all()


def test_every_torch_type_moves(torch):
    @on_ranks(2)
    def _(world):
        dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
        for dtype in sorted(dtypes, key=str):
            if str(dtype).startswith("torch.q"):
                continue  # Bytes cannot be viewed as a quantised type.
            sent = (torch.arange(6 * dtype.itemsize) % (2 if dtype == torch.bool else 251)).byte()
            raw = torch.zeros_like(sent) if world.rank else sent.clone()
            world.broadcast(raw.view(dtype), 0)
            assert torch.equal(raw, sent), dtype


@pytest.mark.parametrize("variables", [{}, FORCED_TCP], ids=["one host", "two hosts"])
def test_a_rank_that_flushes_subnormals_gets_the_same_bits(torch, variables):
    @on_ranks(2, **variables)
    def _(world):
        assert torch.set_flush_denormal(world.rank == 0)
        for count in (3, 100_000):
            for op, expected in (("sum", 6), ("avg", 3)):
                bits = np.full(count, 3, np.int32)
                world.all_reduce(bits.view(np.float32), op)
                assert (bits == expected).all()
        flushed = np.array([3], np.int32).view(np.float32) * np.float32(2)
        assert flushed.view(np.int32)[0] == (0 if world.rank == 0 else 6)


def test_narrow_floats_accumulate_in_float32_and_round_once(torch):
    @on_ranks(3)
    def _(world):
        torch.set_num_threads(1)
        torch.manual_seed(0)
        for name in ("float16", "bfloat16", *FLOAT8):
            dtype = getattr(torch, name)
            for count in (3, 1000, 100_000):
                inputs = [(torch.rand(count) * 3 + 0.1).to(dtype) for _ in range(3)]
                for op, combine in (("sum", torch.add), ("max", torch.maximum)):
                    expected = functools.reduce(combine, [x.float() for x in inputs]).to(dtype)
                    x = inputs[world.rank].clone()
                    world.all_reduce(x, op)
                    assert torch.equal(x.float(), expected.float()), (name, count, op)
        pairs = torch.tensor([[1.0, -2.0], [0.5, 4.0]], dtype=torch.float16)
        world.all_reduce(pairs.view(torch.complex32))
        assert pairs.tolist() == [[3, -6], [1.5, 12]]


def test_tensors_may_be_strided_require_grad_or_meet_numpy(torch):
    @on_ranks(2)
    def _(world):
        weight = torch.nn.Parameter(torch.ones(2, 4))
        world.all_reduce(weight[:, ::2] if world.rank else weight.detach().numpy()[:, ::2])
        assert weight.tolist() == [[2, 1, 2, 1]] * 2
        world.all_reduce(weight, async_op=True).wait()
        assert weight.tolist() == [[4, 2, 4, 2]] * 2
        world.all_reduce(torch.empty(0, 3))
        halves = torch.ones(4, dtype=torch.bfloat16)
        world.all_reduce(OnlyDLPack(halves) if world.rank else halves)
        assert halves.tolist() == [2] * 4


def test_a_tensor_is_read_where_it_lies_and_kept_alive(torch):
    @on_ranks(2)
    def _(world):
        whole = torch.arange(24.0).reshape(4, 6)
        world.all_reduce(whole[1:3, 2::3].t())
        assert (whole - torch.arange(24.0).reshape(4, 6)).sum() == 8 + 11 + 14 + 17
        original = torch.ones(3)
        world.all_reduce(lazy_copy := torch._lazy_clone(original))
        assert (original.tolist(), lazy_copy.tolist()) == ([1] * 3, [2] * 3)
        world.all_reduce(scalar := torch.tensor(1.5, dtype=torch.float64))
        assert scalar == 3
        large = torch.ones(16 << 20)
        work = world.all_reduce(large, async_op=True)
        large.data = torch.zeros(1)  # Would unmap the memory.
        work.wait()


def test_tensors_without_plain_cpu_memory_are_refused(torch):
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

    @on_ranks(1)
    def _(world):
        complexes, freed = torch.ones(2, dtype=torch.complex64), torch.ones(4)[1:]
        freed.untyped_storage().resize_(0)
        for x, cause in [
            (complexes.conj(), "conjugate"),
            (complexes.conj().imag, "negative"),
            (torch.ones(2, device="meta"), "on meta, not on the CPU"),
            (torch.ones(2).to_sparse(), "sparse"),
            (torch.Tensor._make_wrapper_subclass(Wrapper, (2,)), "Wrapper"),
            (freed, "storage was freed"),
            (torch.ones(1).expand(3), "overlap"),
            (torch.ones(2, dtype=torch.uint8).view(torch.bits8), "bits8"),
        ]:
            with pytest.raises(plait.ArgumentError, match=cause):
                world.all_reduce(x)
        assert_usable(world)


def test_plait_makes_tensors_for_torch_types(torch):
    @on_ranks(2)
    def _(world):
        torch.set_num_threads(1)
        for shape in [(), (0, 2), (300, 500)]:
            x = plait.init().empty(shape, torch.bfloat16).fill_(1.5)
            assert (x.shape, x.dtype) == (shape, torch.bfloat16)
            world.all_reduce(x)
            assert (x == 3).all()
        got = world.broadcast(None if world.rank else x, key="x", is_source=world.rank == 0)
        assert (got.shape, got.tolist()) == (x.shape, x.tolist())
