"""Runs a Ray cluster of two nodes on loopback, and prints its address. Ends when its input does."""

import sys

from ampify.core.training.ray.actors import on_loopback

with on_loopback(0) as settings:
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "node_ip_address": settings["_node_ip_address"]}
    head = {"include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=node | head)
    try:
        cluster.add_node(**node)
        print(cluster.address, flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()
