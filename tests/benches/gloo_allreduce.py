"""One rank of Gloo's all-reduce, timed as cluster/allreduce.rs times ours."""

import statistics
import sys
import time

import torch
import torch.distributed as dist

ROUNDS = 3


def main(folder: str, rank: str, hosts: str, megabytes: str) -> None:
    count = len(hosts.split(","))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/gloo", rank=int(rank), world_size=count)
    values, seconds = torch.empty(int(megabytes) * 250_000), []
    for _ in range(ROUNDS):
        values.fill_(1)
        dist.barrier()
        started = time.perf_counter()
        dist.all_reduce(values)
        seconds.append(time.perf_counter() - started)
        assert bool((values == count).all())
    dist.barrier()
    dist.destroy_process_group()
    print(statistics.median(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
