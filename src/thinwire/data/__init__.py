"""Named data sets, readers of users' files, and partitions. Importing this loads no heavy library."""

from thinwire.data.agreement import DisagreementError
from thinwire.data.load import load_data, preview_facts
from thinwire.data.named import NAMED_SETS
from thinwire.data.partitions import PARTITIONS
from thinwire.data.rows import FIRST_RULES, RULES, Data, Rows, Schema
from thinwire.data.settings import DataSettings
from thinwire.data.text import read_text

__all__ = [
    "FIRST_RULES",
    "NAMED_SETS",
    "PARTITIONS",
    "RULES",
    "Data",
    "DataSettings",
    "DisagreementError",
    "Rows",
    "Schema",
    "load_data",
    "preview_facts",
    "read_text",
]
