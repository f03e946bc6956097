"""Counts the bytes that a rank sends to the others, as the kernel has counted them."""

import os
import socket
import struct

import psutil

# Where Linux's `struct tcp_info` has `tcpi_bytes_sent`.
_BYTES_SENT_AT = 200


def _sent_so_far(except_to_port):
    """By connection."""
    sent = {}
    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr and connection.raddr.port != except_to_port:
            with socket.socket(fileno=os.dup(connection.fd)) as own:
                info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_SENT_AT + 8)
            sent[connection.laddr, connection.raddr] = struct.unpack_from("Q", info, _BYTES_SENT_AT)[0]
    return sent


def bytes_sent(work, *, except_to_port=None):
    """What this process sends during `work`, on the connections that are still open after it."""
    before = _sent_so_far(except_to_port)
    work()
    return sum(count - before.get(ends, 0) for ends, count in _sent_so_far(except_to_port).items())
