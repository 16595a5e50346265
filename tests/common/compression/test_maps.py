"""The arithmetic of compression, against plain references, and on hostile bytes."""

import contextlib
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from blindsum_client.daemon.compressing import ErrorFeedback
from blindsum_client.executors.pytorch.model.narrow import narrow_copy, require_sequential_model
from blindsum_common.compression import rotation, submodel
from blindsum_common.compression.patch import apply_patch, make_dense_patch, make_patch
from blindsum_common.compression.projection import Factors, Support
from blindsum_common.errors import ProtocolError
from blindsum_common.model.manifest import FlatModel, Manifest, TensorInfo

seeded = settings(derandomize=True, deadline=None, max_examples=60)


def manifest_of(buffers=0, **shapes):
    infos = [TensorInfo(name=n, shape=s, dtype="float32", role="weight") for n, s in shapes.items()]
    infos += [TensorInfo(name="kept", shape=(buffers,), dtype="int64", role="buffer")] * (
        buffers > 0
    )
    return Manifest(tensors=tuple(infos))


def matrix_of(linear, size):
    return np.stack([linear(column) for column in np.eye(size)], axis=1)


@seeded
@given(st.integers(1, 90), st.integers(0, 99))
def test_a_rotation_keeps_lengths_and_is_undone(length, round):
    forward = matrix_of(lambda x: rotation.rotate(x, b"job", round), length)
    back = matrix_of(lambda x: rotation.unrotate(x, length, b"job", round), len(forward))
    assert np.allclose(forward.T @ forward, np.eye(length), atol=1e-13)
    assert np.allclose(back, forward.T, atol=1e-13)
    angles = 2 * np.pi * np.outer(range(len(forward)), range(length)) / len(forward)
    assert np.allclose(abs(forward), abs(np.cos(angles) + np.sin(angles)) / len(forward) ** 0.5)


@pytest.mark.parametrize("vector", [np.ones(5000), np.eye(5000)[7], np.cos(np.arange(5000))])
def test_a_rotation_spreads_any_vector(vector):
    rotated = rotation.rotate(vector, b"job", 1)
    assert abs(rotated).max() < 5 * np.sqrt(np.mean(rotated**2))


@seeded
@given(st.integers(0, 2**32), st.sampled_from([0, 1e-6, 1, 1e4]), st.booleans(), st.integers(1, 2))
def test_no_factors_from_a_coordinator_lengthen_an_update(seed, scale, repeated, round):
    manifest = manifest_of(w=(5, 2, 3), b=(5,))
    basis = np.random.default_rng(seed).normal(0, scale, (6 if round % 2 else 5, 2))
    basis[:, 1] = basis[:, 1 - repeated]
    factors = Factors(basis.astype("<f2"), manifest, 2, round)
    forward = matrix_of(factors.compress, 35)
    assert np.linalg.norm(forward, 2) <= 1 + 1e-12
    assert np.allclose(matrix_of(factors.expand, len(forward)), forward.T)


@pytest.mark.parametrize("basis", [[np.inf] * 12, [np.nan] * 12, [1.0] * 11, [1.0] * 13])
def test_malformed_factors_are_refused(basis):
    with pytest.raises(ProtocolError):
        Factors(np.array(basis, "<f2"), manifest_of(w=(5, 6)), 2, 1)


def test_a_support_has_the_jobs_size_and_no_more():
    data = Support.write(np.arange(20) % 4 == 0)
    assert Support(data, 20, 5).compress(np.arange(20.0)).tolist() == [0, 4, 8, 12, 16]
    bomb = np.frombuffer(zlib.compress(bytes(10**7)), np.uint8)
    for wrong in (data, 20, 4), (data, 40, 5), (data[:-1], 20, 5), (bomb, 20, 5):
        with pytest.raises(ProtocolError):
            Support(*wrong)


def test_error_feedback_starts_a_repeated_round_again_and_forgets_what_is_not_finite():
    feedback, forbidden = ErrorFeedback(True), ErrorFeedback(False)
    for round, left, owed in (1, 1, 0), (2, 2, 1), (2, 3, 1), (3, np.nan, 3), (4, 5, 3):
        assert feedback.owed(round) == owed
        assert forbidden.owed(round) == 0
        for each in feedback, forbidden:
            each.keep(np.array([left], float))


def test_a_submodel_is_the_whole_network_with_inverted_dropout():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 20, bias=False)
    ).extend([nn.Tanh(), nn.Linear(20, 3)])
    whole = manifest_of(**{name: tuple(it.shape) for name, it in model.named_parameters()})
    require_sequential_model(model, whole)
    shapes = submodel.narrowed(whole, 4)
    assert 0.15 < shapes.weight_count / whole.weight_count <= 0.25
    drawn = submodel.Submodel(whole, shapes, np.random.default_rng(0))
    cut = drawn.cut(FlatModel.from_tensors(whole, model.state_dict()))
    narrow = narrow_copy(model, shapes)
    narrow.load_state_dict({info.name: torch.tensor(view) for info, view in cut.tensors()})

    back = FlatModel(whole)
    back.weights[:] = drawn.expand(cut.weights.astype(float))
    found = {info.name: torch.tensor(view) for info, view in back.tensors()}
    assert all(
        torch.allclose(it[it != 0], model.state_dict()[n][it != 0]) for n, it in found.items()
    )
    channels, units = (found["0.bias"] != 0).float(), found["6.weight"].any(dim=0).float()
    images = torch.randn(5, 1, 8, 8)
    hidden = model[:3](images) * (channels / channels.mean())[:, None, None]
    expected = model[6](model[3:6](hidden) * units / units.mean())
    assert torch.allclose(narrow(images), expected, atol=1e-5)


def models(change):
    old = FlatModel(manifest_of(2, w=(60, 50), empty=(0, 3), one=()))
    old.weights[:], old.buffers[:] = np.random.default_rng(0).normal(size=3001), 7
    new = FlatModel(old.manifest, old.data.copy())
    new.weights[:3000] += change.ravel()
    new.buffers[:] = 2**40 + 1
    return old, new


def test_a_patch_is_small_and_unbiased_and_keeps_buffers_exact():
    random = np.random.default_rng(1)
    old, new = models(random.normal(size=3000))
    patches = [make_patch(old, new, 0, random) for _ in range(200)]
    errors = np.array([apply_patch(old, patch).weights - new.weights for patch in patches])
    assert len(patches[0]) < len(old.data) / 4
    assert abs(errors).max() < 4.5 / 127
    assert errors.mean(axis=0).std() < errors.std() / 10
    assert apply_patch(old, patches[0]).buffers.tolist() == [2**40 + 1] * 2


def test_a_change_of_low_rank_travels_as_factors():
    random = np.random.default_rng(1)
    old, new = models(random.normal(size=(60, 2)) @ random.normal(size=(2, 50)))
    assert len(patch := make_patch(old, new, 2, random)) < 600
    assert np.allclose(apply_patch(old, patch).weights, new.weights, atol=2e-3)
    assert len(make_patch(old, new, 1, random)) > 2000


@seeded
@given(st.binary(max_size=20), st.integers(0, 3100), st.integers(0, 2))
def test_a_damaged_patch_is_refused_or_gives_some_model(junk, at, rank):
    old, new = models(np.ones(3000))
    plain = zlib.decompress(make_patch(old, new, rank, np.random.default_rng(0))[8:])
    at %= len(plain)
    with pytest.raises(ProtocolError):
        apply_patch(old, deflated(plain[:at]))
    with contextlib.suppress(ProtocolError):
        damaged = deflated(plain[:at] + junk + plain[at + len(junk) :])
        assert len(apply_patch(old, damaged).data) == len(old.data)


def deflated(plain):
    return np.frombuffer(bytes(8) + zlib.compress(plain), np.uint8)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("size", [0.0, 1e-3, 10.0])
def test_a_dense_patch_gives_both_ends_one_model_within_half_a_level(bits, size):
    old, new = models(size * np.random.default_rng(0).normal(size=3000))
    wanted, largest = new.weights.copy(), np.abs(new.weights - old.weights).max()
    patch = make_dense_patch(old, new, bits)
    assert len(patch) < 3000 * bits / 8 + 40
    assert apply_patch(old, patch).data.tobytes() == new.data.tobytes()
    assert np.abs(new.weights - wanted).max() <= largest / (2**bits - 2) + 1e-5 * (size > 0)
    for damaged in patch[:-1], np.r_[patch, patch[:1]], np.r_[patch[:1] + 1, patch[1:]]:
        with pytest.raises(ProtocolError):
            apply_patch(old, damaged)
