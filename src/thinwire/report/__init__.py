"""Tables, figures and the HTML page, made from results folders alone. The names below are public."""

from thinwire.report.figure import draw_panels
from thinwire.report.link import Link
from thinwire.report.page import write_report
from thinwire.report.panel import Panel
from thinwire.report.reading import read_results
from thinwire.report.results import Results
from thinwire.report.table import Table
from thinwire.report.tabulate import tables
from thinwire.report.target import Target

__all__ = ["Link", "Panel", "Results", "Table", "Target", "draw_panels", "read_results", "tables", "write_report"]
