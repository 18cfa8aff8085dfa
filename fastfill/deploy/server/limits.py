"""How much the server takes on. This module imports nothing heavy, so that the command can show the defaults."""

from dataclasses import dataclass

# A client has STALL_SECONDS for its headers, and then for each STRIDE bytes of its upload and of the reply.
STALL_SECONDS = 30
STRIDE = 64_000
IN_MEMORY = 2**20  # bytes; a larger reply waits in a temporary file, as Starlette has a larger upload do


@dataclass(frozen=True)
class Limits:
    megabytes: float = 100
    """The largest request, with all its files."""
    megapixels: float = 65
    """The largest image in a request."""
    queue: int = 32
    """Requests of each size that may be waiting or running. Uploads and replies have room for as many full requests."""
