"""Routes IPv4 packets between new TUN interfaces, and delays each packet. Not every kernel has netem.

python delay_line.py SECONDS_EACH_WAY NAME=ADDRESS...
"""

import contextlib
import fcntl
import os
import select
import socket
import struct
import sys
import time
from collections import deque

TUNSETIFF, BARE_IP_PACKETS = 0x400454CA, 0x1001
DESTINATION = slice(16, 20)


def interface(name: str) -> int:
    end = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(end, TUNSETIFF, struct.pack("16sH22x", name.encode(), BARE_IP_PACKETS))
    return end


def main(delay: str, *hosts: str) -> None:
    ends = {socket.inet_aton(address): interface(name) for name, address in (one.split("=") for one in hosts)}
    under_way: deque[tuple[float, bytes]] = deque()
    print("ready", file=sys.stderr, flush=True)
    while True:
        pause = max(0, under_way[0][0] - time.monotonic()) if under_way else None
        for end in select.select(ends.values(), [], [], pause)[0]:
            under_way.append((time.monotonic() + float(delay), os.read(end, 65536)))
        while under_way and under_way[0][0] <= time.monotonic():
            _, packet = under_way.popleft()
            # The packet may be IPv6, or its interface not up yet.
            with contextlib.suppress(KeyError, OSError):
                os.write(ends[packet[DESTINATION]], packet)


if __name__ == "__main__":
    main(*sys.argv[1:])
