"""What NCCL keeps for a communicator's connections, and so how many channels an exchange may have.

See https://github.com/NVIDIA/nccl/issues/1685
"""

from __future__ import annotations

CHANNELS = (32, 16, 8, 4, 2, 1)
"""NCCL rounds their number to a power of two. One carries 15 to 25 GB/s, and 32 fill an H100's NVLink."""
CHANNEL_BYTES = 12 << 20
"""Of GPU memory, for each local peer on each channel, until the communicator ends."""
USUAL_ROOM = 8 * 7 * CHANNEL_BYTES
"""Where no budget gives more: eight channels in a host of eight GPUs."""

REMOTE_CHANNELS = 8
"""Remote peers share one buffer for each channel, so they take little GPU memory however many they are."""
CONNECTION_BYTES = 3 << 20
"""Of pinned host memory, for each remote peer on each of its channels. Two of the three are for relaying by PXN."""
_MOST_CHANNELS_TO_A_REMOTE_PEER = 4
_FEW_CONNECTIONS = 32


def channels_within(room: int, local_peers: int) -> int:
    """The most whose buffers fit that many bytes, or else one."""
    for channels in CHANNELS:
        if channels * local_peers * CHANNEL_BYTES <= room:
            return channels
    return 1


def channels_to_each(remote_peers: int) -> int:
    """Above 16 ranks NCCL would give all peers on one host a single channel, which cannot fill a 400 Gb/s link.

    A rank with many peers has them on many hosts, and so fills its link anyway.
    """
    channels = _MOST_CHANNELS_TO_A_REMOTE_PEER
    while channels > 1 and channels * remote_peers > _FEW_CONNECTIONS:
        channels //= 2
    return channels
