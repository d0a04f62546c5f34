"""From the `[data]` table of an experiment file to each agent's rows.

    files --read--> Samples --facts of all agents--> Schema --Encoder--> inputs --partition--> Rows

Each process reads only its own files, into `Samples`. The processes exchange facts about them, never rows, and each
derives the same `Schema`: the columns, categories, classes, fill and scaling. The `Encoder` is fitted in this way, and
then applied to the training and test rows. The schema is saved with the model, so that `predict` applies the same
encoder to new rows.

| File | Job |
|---|---|
| `load` | `load_data`, which takes those steps in order. **Start here** |
| `new_rows` | the same steps for `predict` |
| `settings`, `dictionary` | the `[data]` table, and its entries about single columns |
| `samples` | what every reader returns |
| `rows` | what `load_data` returns: `Data`, its `Rows` and the `Schema` |
| `files` | which files a process reads, and with which reader |
| `agreement/` | the facts that travel, and the schema that follows from them |
| `encoder` | the `Encoder` |
| `statistics` | the means that fill gaps, and the moments that standardise |
| `labels` | renaming and checking one file's labels |
| `spellings` | when two texts are one value, and which texts are gaps |
| `partitions` | sharing rows out among agents, and holding some out for tests |
| `private` | what changes under differential privacy |
| `notes` | telling the user what was done to a table |

| Reader | Reads |
|---|---|
| `tables/` | CSV, Parquet, workbooks, Stata, SAS and DataFrames |
| `libsvm`, `npz`, `leaf` | files of those formats |
| `named_sets`, `cache` | the data sets that have names, and their downloads |
| `torch_datasets` | a user's `FILE.py:FUNCTION`, whose rows are used as they come |
| `text`, `formats` | any file as bytes or text, and which format it has |

Importing this package loads no heavy library.
"""

from thinwire.data.agreement.exchange import DisagreementError
from thinwire.data.load import load_data, preview_facts
from thinwire.data.named_sets import NAMED_SETS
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
