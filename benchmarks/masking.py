"""What a federation's secure sum costs in each round, by its clients and its shared values.

All sides run in this process, so the figures are CPU time without the network.
"""

import time

import numpy as np
from measure import print_table

from ampify.core.training.federated_sides.secure_sum import MaskedSum, MaskingClient

CASES = [(3, 10**6), (3, 10**7), (10, 10**6), (30, 10**6), (60, 10**5)]


def one_round(count: int, size: int) -> tuple[float, float, float]:
    """A client's seconds, the server's, and the largest error of the mean. One client is lost."""
    values = np.random.default_rng(0).normal(size=size)
    began = time.process_time()
    clients = {rank: MaskingClient(rank, 2) for rank in range(count)}
    roster = {rank: client.keys for rank, client in clients.items()}
    sealed = {rank: client.sealed_shares(roster) for rank, client in clients.items()}
    total, survivors = MaskedSum(roster, 2, size), list(clients)[1:]
    for rank in survivors:
        shares = {other: sealed[other][rank] for other in clients if other != rank}
        total.add(rank, clients[rank].masked(values, shares))
    revealed = {rank: clients[rank].revealed_shares(survivors) for rank in survivors}
    masked = time.process_time()
    found = total.unmasked(revealed)
    unmasking = time.process_time() - masked
    error = np.abs(found / len(survivors) - values).max()
    return (masked - began) / len(survivors), unmasking, error


def main() -> None:
    rows = []
    for count, size in CASES:
        client, server, error = one_round(count, size)
        rows.append([count, f"{size:,}", f"{client:.2f}", f"{server:.2f}", f"{error:.0e}"])
    print_table(
        ["Clients", "Values", "Each client, s", "The server's unmasking, s", "Largest error"], rows
    )


if __name__ == "__main__":
    main()
