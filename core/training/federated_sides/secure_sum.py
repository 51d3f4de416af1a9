"""A sum of the clients' vectors, of which the server sees none (Bonawitz et al., CCS 2017).

It has the four phases of Flower's SecAgg+, with every client as every other's neighbour:

1. Each client makes two key pairs, and all are told the public keys.
2. Each cuts two secrets into Shamir shares, and encrypts one of each for every other client.
3. Each sends its vector under a mask of its own, and a mask for every other client. The two masks
   of a pair cancel in the sum.
4. Each reveals its shares: of the own mask's seed of those whose vectors arrived, and of the
   pairs' key of those whose did not. Nobody reveals both for one client.

Every key and seed serves one sum. Bad input from another side raises ValueError.
"""

import secrets
from collections.abc import Collection, Mapping

import numpy as np
from Cryptodome.Protocol.SecretSharing import Shamir
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from msgspec import Struct

from ...formats.tensors import Array

# A seed, and each share of one.
SECRET_BYTES = 16
# Two shares, and AES-GCM's tag.
SEALED_BYTES = 2 * SECRET_BYTES + 16
# Values are added as multiples of this, modulo 2^64.
RESOLUTION = 2.0**-24
WORD = np.dtype("<i8")

_WORDS_AT_ONCE = 2**18
# Each key encrypts a single message, so one nonce does for all.
_NONCE = bytes(12)


class PublicKeys(Struct, frozen=True, forbid_unknown_fields=True):
    # For the encryption of shares, and for the masks of pairs.
    sealing: bytes
    masking: bytes

    def check(self) -> None:
        """Refuses what is no key, or a point that would give everyone the same secret."""
        for key in (self.sealing, self.masking):
            X25519PrivateKey.generate().exchange(X25519PublicKey.from_public_bytes(key))


def threshold(clients: int, fewest: int) -> int:
    """How many of a round's clients must stay to its end.

    It is more than half, so that no two groups can each give one of a client's two secrets away.
    """
    return max(fewest, clients // 2 + 1)


def largest_value(clients: int) -> float:
    """Up to this size, the sum of that many clients' values does not wrap around."""
    return 2**62 * RESOLUTION / clients


def masked_length(values: int) -> int:
    """Behind its values, each client puts a 1. Their total shows that the masks came off."""
    return values + 1


class MaskingClient:
    """One client's part in one sum. Call each method once, in the order in which they stand."""

    def __init__(self, rank: int, fewest: int) -> None:
        self._rank, self._fewest = rank, fewest
        self._own_seed = secrets.token_bytes(SECRET_BYTES)
        self._key_seed = secrets.token_bytes(SECRET_BYTES)
        self._sealing, self._masking = X25519PrivateKey.generate(), _masking_key(self._key_seed)
        self.keys = PublicKeys(_public(self._sealing), _public(self._masking))
        self._roster: Mapping[int, PublicKeys] = {}
        # By the client whose secrets they are: a share of its own seed, and one of its key's.
        self._shares: dict[int, bytes] = {}

    def sealed_shares(self, roster: Mapping[int, PublicKeys]) -> dict[int, bytes]:
        """For each other client of the round, what only that one can read."""
        self._roster, ranks = roster, sorted(roster)
        if roster.get(self._rank) != self.keys:
            raise ValueError("a list of keys without this client's")
        self._check_enough(roster)
        needed = threshold(len(roster), self._fewest)
        seeds = self._own_seed, self._key_seed
        own, key = (Shamir.split(needed, len(ranks), seed, ssss=False) for seed in seeds)
        shares = {rank: own[place][1] + key[place][1] for place, rank in enumerate(ranks)}
        self._shares[self._rank] = shares.pop(self._rank)
        return {
            other: self._cipher(self._rank, other).encrypt(_NONCE, both, None)
            for other, both in shares.items()
        }

    def masked(self, values: Array, sealed: Mapping[int, bytes]) -> Array:
        """`sealed` is what the others have encrypted for this client, by sender."""
        if not sealed.keys() <= self._roster.keys() - {self._rank}:
            raise ValueError("shares of a client that is not in the round")
        self._check_enough({self._rank, *sealed})
        words = np.ones(masked_length(len(values)), WORD)
        words[:-1] = np.rint(values / RESOLUTION)
        _add_mask(words, _derived(self._own_seed, "own mask"), 1)
        for other, message in sealed.items():
            try:
                self._shares[other] = self._cipher(other, self._rank).decrypt(_NONCE, message, None)
            except InvalidTag:
                raise ValueError(f"shares that client {other} has not encrypted") from None
            _add_pair_mask(words, self._masking, self._roster[other], self._rank < other)
        return words

    def revealed_shares(self, survivors: Collection[int]) -> dict[int, bytes]:
        """One share for each client that has sent some. `survivors` have sent their vectors too."""
        alive = set(survivors)
        if self._rank not in alive or not alive <= self._shares.keys():
            raise ValueError("survivors that are not the round's")
        self._check_enough(alive)
        shares, self._shares = self._shares, {}
        return {
            rank: both[:SECRET_BYTES] if rank in alive else both[SECRET_BYTES:]
            for rank, both in shares.items()
        }

    def _check_enough(self, clients: Collection[int]) -> None:
        if len(clients) < threshold(len(self._roster), self._fewest):
            raise ValueError("a round with too few clients to hide this one's update")

    def _cipher(self, sender: int, recipient: int) -> AESGCM:
        other = self._roster[recipient if sender == self._rank else sender]
        secret = self._sealing.exchange(X25519PublicKey.from_public_bytes(other.sealing))
        return AESGCM(_derived(secret, f"shares from {sender} to {recipient}"))


class MaskedSum:
    """The server's part. It keeps only the running total of the masked vectors."""

    def __init__(self, roster: Mapping[int, PublicKeys], fewest: int, values: int) -> None:
        self._roster, self.needed = roster, threshold(len(roster), fewest)
        self._total = np.zeros(masked_length(values), WORD)
        self.survivors: list[int] = []

    def add(self, rank: int, words: Array) -> None:
        if words.dtype != WORD or words.shape != self._total.shape:
            raise ValueError(f"an update that is not int64[{len(self._total)}]")
        self._total += words
        self.survivors.append(rank)

    def unmasked(self, revealed: Mapping[int, Mapping[int, bytes]]) -> Array | None:
        """The sum of the survivors' values, given the shares that each has revealed.

        None if the masks do not come off, because the shares are too few or false.
        """
        places = {rank: place for place, rank in enumerate(sorted(self._roster), 1)}
        holders, total = list(revealed)[: self.needed], self._total.copy()
        for owner in revealed[holders[0]]:
            shares = [(places[rank], revealed[rank][owner]) for rank in holders]
            seed = Shamir.combine(shares, ssss=False)
            if owner in self.survivors:
                _add_mask(total, _derived(seed, "own mask"), -1)
                continue
            # The masks that the lost client would have added cancel those of the survivors.
            key = _masking_key(seed)
            for other in self.survivors:
                _add_pair_mask(total, key, self._roster[other], owner < other)
        return total[:-1] * RESOLUTION if total[-1] == len(self.survivors) else None


def _derived(secret: bytes, purpose: str) -> bytes:
    return HKDF(SHA256(), 32, salt=None, info=f"ampify {purpose}".encode()).derive(secret)


def _masking_key(seed: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(_derived(seed, "masking key"))


def _public(key: X25519PrivateKey) -> bytes:
    return key.public_key().public_bytes_raw()


def _add_pair_mask(words: Array, own: X25519PrivateKey, other: PublicKeys, is_first: bool) -> None:
    secret = own.exchange(X25519PublicKey.from_public_bytes(other.masking))
    _add_mask(words, _derived(secret, "pair mask"), 1 if is_first else -1)


def _add_mask(words: Array, key: bytes, sign: int) -> None:
    """A mask is the key stream of AES-256 in counter mode."""
    stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
    for start in range(0, len(words), _WORDS_AT_ONCE):
        part = words[start : start + _WORDS_AT_ONCE]
        part += sign * np.frombuffer(stream.update(bytes(part.nbytes)), WORD)
