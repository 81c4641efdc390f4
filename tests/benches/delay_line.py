"""Joins two new TUN interfaces, and delays each packet. Not every kernel has netem.

python delay_line.py NAME NAME SECONDS_EACH_WAY
"""

import contextlib
import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

TUNSETIFF, BARE_IP_PACKETS = 0x400454CA, 0x1001


def interface(name: str) -> int:
    end = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(end, TUNSETIFF, struct.pack("16sH22x", name.encode(), BARE_IP_PACKETS))
    return end


def main(first: str, second: str, delay: str) -> None:
    ends = [interface(first), interface(second)]
    under_way: deque[tuple[float, int, bytes]] = deque()
    print("ready", file=sys.stderr, flush=True)
    while True:
        pause = max(0, under_way[0][0] - time.monotonic()) if under_way else None
        for end in select.select(ends, [], [], pause)[0]:
            under_way.append((time.monotonic() + float(delay), sum(ends) - end, os.read(end, 65536)))
        while under_way and under_way[0][0] <= time.monotonic():
            _, end, packet = under_way.popleft()
            # The other interface may not be up yet.
            with contextlib.suppress(OSError):
                os.write(end, packet)


if __name__ == "__main__":
    main(*sys.argv[1:])
