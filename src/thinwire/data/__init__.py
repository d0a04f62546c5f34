"""Named data sets, readers of users' files, and partitions. Importing this loads no heavy library."""

from thinwire.data.load import load_data
from thinwire.data.named import NAMED_SETS
from thinwire.data.partitions import PARTITIONS
from thinwire.data.rows import Data, Rows, Schema
from thinwire.data.settings import DataSettings
from thinwire.data.text import read_text

__all__ = ["NAMED_SETS", "PARTITIONS", "Data", "DataSettings", "Rows", "Schema", "load_data", "read_text"]
