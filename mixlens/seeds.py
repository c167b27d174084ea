"""Random streams. Each derives from a seed, a purpose and indices, so that no two coincide."""

import hashlib

import numpy as np

from mixlens.errors import require_integer


def derive_seed(seed: int, purpose: str, *indices: int) -> int:
    require_integer("seed", seed, 0)
    key = repr((int(seed), purpose, *map(int, indices))).encode()
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little") >> 1


def stream(seed: int, purpose: str, *indices: int) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, purpose, *indices))
