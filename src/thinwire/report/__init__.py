"""Turns results folders into tables, figures and an HTML page. The names in `__all__` are public.

A report needs nothing but the folder, so it can be drawn at any time, even while the run goes on. `read_results` reads
the folder through `thinwire.store` and returns `Results`. These hold a `Series` for each method, with its rows seed by
seed. Tables and figures show the median over the seeds, and `write_report` puts them all on one page.

| File | Job |
|---|---|
| `results` | `Results` and `Series`: one folder's numbers, and their medians over seeds. **Start here** |
| `reading` | reads folders, and finds the model file that a folder stands for |
| `best_settings` | keeps each method's best setting in a sweep |
| `options` | `Target`, the level of a metric to reach, and `Link`, which estimates the time on a slow link |
| `columns` | the title, unit and meaning of each column. A new built-in metric gets a line here |
| `number_formats` | writes the numbers of a column in one format |
| `table` | `Table`: building one from each seed's numbers, and writing it as CSV |
| `latex` | writes a `Table` as LaTeX that fits a page |
| `result_tables` | which tables a report has, and what is in each |
| `pooled_tables` | those about the final model: over all sites, at each site, and what each gains |
| `privacy` | the table and the statement about differential privacy |
| `notes` | the notes under the tables: the runs' messages, and what could mislead a reader |
| `panel` | `Panel`, which describes one panel of a figure |
| `figure` | `draw_panels`, which checks panels, draws them and saves the figure |
| `pictures` | which figures the page has, with their captions |
| `drawing/` | all code that needs Matplotlib |
| `page` | `write_report`, which fills in `templates/report.html` and writes every file |
| `file_names` | the names of a report's files |

Importing this package loads neither Matplotlib nor PyTorch.
"""

from thinwire.report.figure import draw_panels
from thinwire.report.options import Link, Target
from thinwire.report.page import write_report
from thinwire.report.panel import Panel
from thinwire.report.reading import read_results
from thinwire.report.result_tables import tables
from thinwire.report.results import Results
from thinwire.report.table import Table

__all__ = ["Link", "Panel", "Results", "Table", "Target", "draw_panels", "read_results", "tables", "write_report"]
