"""The quality that a lossy WebP was saved at, from the quantisers in its frame header (RFC 6386, section 9)."""

import numpy as np

HEADER_BYTES = 96  # of a VP8 chunk, which reach past its quantisers


def quality_of(chunk: bytes) -> float:
    """Estimate the libwebp quality, 0 to 100, that gives the quantisers of the VP8 `chunk`."""
    bits, segments, weights = _Bits(chunk[10:]), None, np.array([1, 0, 0, 0])
    bits.read(2)  # colour space and clamping
    if bits.read():
        has_map, has_data = bits.read(), bits.read()
        if has_data:
            absolute, segments = bits.read(), np.array([bits.optional(7) for _ in range(4)])
            for _ in range(4):
                bits.optional(6)  # loop filter levels
        if has_map:  # the probabilities of a binary tree, which tell how much of the image each segment has
            root, left, right = (bits.read(8) / 255 if bits.read() else 1 for _ in range(3))
            weights = np.array([root * left, root * (1 - left), (1 - root) * right, (1 - root) * (1 - right)])
    bits.read(10)  # loop filter type, level and sharpness
    if bits.read() and bits.read():
        for _ in range(8):
            bits.optional(6)  # loop filter adjustments
    bits.read(2)  # partitions
    base = bits.read(7)
    quantisers = np.full(4, base) if segments is None else segments + (0 if absolute else base)
    # libwebp gives a segment the quantiser 127 (1 - c ** (e / 3)), rounded down, where the exponents e average 1 and c
    # rises linearly with the quality, by 2/3 up to 75 and by 2 from there.
    c = np.exp(3 * weights @ np.log(1 - (quantisers.clip(0, 126) + 0.5) / 127))
    return float(100 * (1.5 * c if c < 0.5 else (c + 1) / 2))


class _Bits:
    """VP8's arithmetic decoder, for header fields, whose bits all have probability 1/2."""

    def __init__(self, data: bytes) -> None:
        self._value, self._range = int.from_bytes(data.ljust(HEADER_BYTES, b"\0"), "big"), 255
        self._shift = 8 * max(len(data), HEADER_BYTES) - 8

    def read(self, count: int = 1) -> int:
        number = 0
        for _ in range(count):
            split = (self._range + 1) // 2
            bit = self._value >> self._shift >= split
            self._value -= bit * (split << self._shift)
            self._range = self._range - split if bit else split
            while self._range < 128:
                self._range, self._shift = 2 * self._range, self._shift - 1
            number = 2 * number + bit
        return number

    def optional(self, count: int) -> int:
        """Read a flag and then, if it is set, a magnitude of `count` bits and a sign."""
        return self.read(count) * (1 - 2 * self.read()) if self.read() else 0
