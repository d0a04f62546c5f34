"""What format 1 left unsaid."""

from thinwire.methods.base import Method
from thinwire.network.network import Network


def as_first_released(method: Method, network: Network) -> Method:
    """The unprepared method, with its automatic settings as format 1 worked them out. That format saved "auto"."""
    return method
