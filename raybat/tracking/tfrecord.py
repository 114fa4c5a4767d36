"""TensorBoard's record framing.

TensorBoard's own writer computes CRC-32C byte by byte in Python, which takes 80 ms for one preview image. The driver
would spend that between every two epochs, so the checksum is vectorized here.
"""

import math
import struct

import numpy as np
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import CRC_TABLE, crc_update

_TABLE = np.array(CRC_TABLE, np.uint32)
_BITS = np.uint32(1) << np.arange(32, dtype=np.uint32)
_ALL_BITS = 0xFFFFFFFF
_MASK_OFFSET = 0xA282EAD8
MIN_VECTORIZED_BYTES = 4096


def compute_crc32c(content: bytes) -> int:
    """A CRC is linear, so equal blocks can be processed in parallel and then combined."""
    if len(content) < MIN_VECTORIZED_BYTES:
        return crc_update(0, content)
    block_size = math.isqrt(len(content))
    head_size = len(content) % block_size
    blocks = np.frombuffer(content, np.uint8, offset=head_size).reshape(-1, block_size)
    # 32 further blocks of zeros show how one block moves each bit of the register.
    registers = np.concatenate([_BITS, np.zeros(len(blocks), np.uint32)])
    for column in np.pad(blocks, ((32, 0), (0, 0))).T:
        registers = _TABLE[registers.astype(np.uint8) ^ column] ^ (registers >> 8)
    register = np.uint32(crc_update(0, content[:head_size]) ^ _ALL_BITS)
    for block_register in registers[32:]:
        register = np.bitwise_xor.reduce(registers[:32][register & _BITS != 0]) ^ block_register
    return int(register) ^ _ALL_BITS


def encode_record(content: bytes) -> bytes:
    """Return the length and the content, each followed by its masked checksum."""
    encoded = b""
    for part in (struct.pack("<Q", len(content)), content):
        crc = compute_crc32c(part)
        encoded += part + struct.pack("<I", ((crc >> 15 | crc << 17) + _MASK_OFFSET) & _ALL_BITS)
    return encoded
