"""Edge lists as people publish them. NetworkX's own parser knows no headers or counts, and names no line in errors.

Each line is first cut into cells. The links may then be preceded by titles and a header, or by the counts of nodes and
links. Those are taken off, and every line that is left must be a link. A file that could be read in two ways is
refused, as a wrong graph would train without any sign of it.
"""

import csv
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import networkx as nx

from thinwire.errors import InputError

Node = int | str
Lines = dict[int, list[str]]
"""The cells of each line that has any, by the line's number."""

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")  # with a decimal point or a decimal comma
_COMMENT = re.compile(r"#.*|^\s*%.*")
# Two whole numbers and nothing else, however they are quoted and separated.
_TWO_INTEGERS = re.compile(r'(?P<before>[\s,;"]*)(?P<one>\d+)[\s"]*[\s,;][\s"]*(?P<other>\d+)[\s,;"]*')
_STARTS_WITH_SPACED_NUMBERS = re.compile(r"\s*\d+\s+\d")
_WEIGHT_ATTRIBUTE = re.compile(r"""['"]weight['"]: (?:np\.\w+\()?([-+.\de]+)""")  # also as np.float64(2.5)

_END_COLUMNS = [("source", "target"), ("from", "to"), ("src", "dst"), ("node1", "node2"), ("start", "end")]
_WEIGHT_COLUMNS = ("weight", "w", "value", "cost", "distance", "length", "capacity", "bandwidth", "latency")
_LONGEST_LINE = 100_000  # that the csv module takes
_FORM = "A line holds the two ends of a link, and perhaps its weight"


class Header(NamedTuple):
    line: int
    cells: list[str]


def parse_edge_list(text: str, path: Path, agents: int) -> nx.Graph:
    """Return a graph whose nodes and links carry the `line` on which they first occur, and links their `weight`."""
    lines: Lines = {}
    for number, line in enumerate(text.split("\n"), 1):
        cells = _cells(line)
        if any(cells):
            lines[number] = cells

    header = _take_header(lines)
    if header:
        lines = _in_link_order(lines, header, path)
    else:
        lines = {number: _filled(cells) for number, cells in lines.items()}
        if not _take_lone_counts(lines, path, agents):
            _take_line_of_counts(lines, path, agents)
        _require_no_neighbour_lists(lines, path)

    graph = nx.MultiGraph()
    for number, cells in lines.items():
        ends = _ends(cells, path, number)
        weight: float = 1
        if len(cells) > 2 and _is_number(cells[2]):
            weight = float(cells[2].replace(",", "."))
        elif len(cells) > 2 and not header:
            raise InputError(f"{path}, line {number}: {cells[2]!r} is not a weight. {_FORM}. Quote names with spaces")
        graph.add_nodes_from([end for end in ends if end not in graph], line=number)
        graph.add_edge(*ends, line=number, weight=weight)
    return graph


def as_node(text: str) -> Node:
    """Return a whole number as an integer, so that 3, 3.0 and NumPy's 3.000e+00 are one node, and a name as it is."""
    if text.isdecimal() and len(text) < 100:  # Python refuses to convert very many digits
        return int(text)
    if "," not in text and _is_number(text) and float(text).is_integer():
        return int(float(text))
    return text


def _ends(cells: list[str], path: Path, number: int) -> list[Node]:
    """Return the two nodes that a line links."""
    ends = [as_node(cell) for cell in cells[:2] if cell]
    has_fraction = any(isinstance(end, str) and _is_number(end) for end in ends)
    if len(ends) < 2 or has_fraction:
        raise InputError(f"{path}, line {number}: expected two agent numbers or names, not {cells[:2]}. {_FORM}")
    return ends


def _cells(line: str) -> list[str]:
    """Cut a line into cells, without its comment and without empty cells at its end."""
    line = _COMMENT.sub("", line)
    line, _, attributes = line.partition("{")  # NetworkX writes them after each link, as a dictionary
    cells = _split(line)
    while cells and not cells[-1]:
        cells.pop()
    if cells and attributes:
        weight = _WEIGHT_ATTRIBUTE.search(attributes)
        cells.append(weight[1] if weight else "1")
    return cells


def _split(line: str) -> list[str]:
    """Split a line at the delimiter that it seems to use."""
    if pair := _TWO_INTEGERS.fullmatch(line):
        empty_cells = pair["before"].count(",") + pair["before"].count(";")
        return [""] * empty_cells + [pair["one"], pair["other"]]
    if _STARTS_WITH_SPACED_NUMBERS.match(line):  # then a comma further on is a decimal one
        return line.split()
    delimiter = next((mark for mark in "\t;," if mark in line.strip()), " ")
    reader = csv.reader([line[:_LONGEST_LINE].strip(" ")], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(reader, [])]


def _take_header(lines: Lines) -> Header | None:
    """Remove the lines of text before the first link, and return the last of them if it is a header and no title.

    Links between named nodes are text too. But in a connected graph, each shares a node with another line.
    """
    lines_with_cell = Counter(cell for cells in lines.values() for cell in set(cells))
    last_removed = None
    for number, cells in list(lines.items())[:-1]:
        words = _filled(cells)
        is_link = _is_number(words[0]) or any(lines_with_cell[word] > 1 for word in words[:2])
        if is_link:
            break
        last_removed = Header(number, lines.pop(number))
    if last_removed is None or len(last_removed.cells) < 2:
        return None
    is_as_wide_as_a_link = any(len(cells) == len(last_removed.cells) for cells in lines.values())
    if is_as_wide_as_a_link or _named_end_columns(last_removed):
        return last_removed
    return None


def _in_link_order(lines: Lines, header: Header, path: Path) -> Lines:
    """Return the lines with only the cells of a link: its two ends, and its weight if the header has one."""
    columns = _link_columns(header, path)
    reordered = {}
    for number, cells in lines.items():
        missing = len(header.cells) - len(cells)
        if missing < 0:
            raise InputError(f"{path}, line {number}: there are more cells than the header names. {_FORM}")
        padded = cells + [""] * missing
        reordered[number] = [padded[column] for column in columns]
    return reordered


def _link_columns(header: Header, path: Path) -> list[int]:
    """Return the columns of a link's two ends, and that of its weight if there is one."""
    names = _column_names(header)
    weights = [column for column, name in enumerate(names) if name in _WEIGHT_COLUMNS]
    ends = _named_end_columns(header)
    if not ends:  # then they are the only other columns that have a name
        ends = [column for column, name in enumerate(names) if name and column not in weights]
    if len(ends) != 2:
        raise InputError(
            f"{path}, line {header.line}: which of {', '.join(header.cells)} are a link's ends? "
            "Name them source and target"
        )
    return ends + weights[:1]


def _named_end_columns(header: Header) -> list[int]:
    """Return the two columns that have usual names for a link's ends, or none."""
    names = _column_names(header)
    for source, target in _END_COLUMNS:
        if source in names and target in names:
            return [names.index(source), names.index(target)]
    return []


def _column_names(header: Header) -> list[str]:
    """Return the header's cells in a form in which "Node 1" and "node_1" are the same."""
    return [re.sub(r"[\s_-]", "", cell.casefold()) for cell in header.cells]


def _take_lone_counts(lines: Lines, path: Path, agents: int) -> bool:
    """Remove up to two first lines that hold just the count of nodes or of links. Return whether there were any."""
    counts = {}
    for number, cells in list(lines.items())[:2]:
        if len(cells) > 1 or not cells[0].isdecimal():
            break
        counts[number] = as_node(cells[0])
        del lines[number]
    for number, count in counts.items():
        if count not in (agents, len(lines)):
            raise InputError(
                f"{path}, line {number}: {count} is neither the number of agents ({agents:,}) nor of the links below "
                f"({len(lines):,}). Correct it, or copy the file again if it is cut off"
            )
    return bool(counts)


def _take_line_of_counts(lines: Lines, path: Path, agents: int) -> None:
    """Remove a first line that holds the counts of both nodes and links. Such a line looks just like a link."""
    if len(lines) < 2:
        return
    number = next(iter(lines))
    first_cells, *other_lines = lines.values()
    values = list(map(as_node, first_cells))
    plain_counts = [agents, len(other_lines)]
    matrix_market_counts = [agents, agents, len(other_lines)]
    if values not in (plain_counts, matrix_market_counts):
        return

    # The counts are right. But would the line also be a new link between nodes that are numbered from 1?
    ends = set(values[:2])
    links = [set(map(as_node, cells[:2])) for cells in other_lines]
    nodes = set().union(*links)
    looks_like_link = len(ends) == 2 and len(first_cells) == len(other_lines[0])
    fits_the_graph = nodes | ends == set(range(1, agents + 1)) and ends not in links
    if looks_like_link and fits_the_graph:
        raise InputError(
            f"{path}, line {number}: this may be a link, or the numbers of nodes and links. "
            "Put # before it if it counts them, or else swap its two numbers"
        )
    brings_needed_node = not ends <= nodes and len(nodes) != agents
    if not brings_needed_node:
        del lines[number]


def _require_no_neighbour_lists(lines: Lines, path: Path) -> None:
    """Refuse a node and all its neighbours on a line, or a matrix: their further cells would pass for weights."""
    width = len(next(iter(lines.values()), []))
    # The neighbour lists of a ring have three cells each, as links with weights have.
    are_neighbour_lists = width > 2 and _lists_are_mutual(lines)
    for number, cells in lines.items():
        if len(cells) < 2:  # `_ends` has a better message for that
            continue
        if len(cells) != width or len(cells) > 3 or are_neighbour_lists:
            raise InputError(
                f"{path}, line {number}: this may be a list of neighbours, a row of a matrix, or a damaged link. "
                f"{_FORM}. All lines must be alike; to keep more columns, add a header that names source and target"
            )


def _lists_are_mutual(lines: Lines) -> bool:
    """Whether each line starts with a different node, and every node that it lists lists that one in turn."""
    first_cells = {cells[0] for cells in lines.values()}
    pairs = {(cells[0], listed) for cells in lines.values() for listed in cells[1:]}
    return len(first_cells) == len(lines) and all((listed, node) in pairs for node, listed in pairs)


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell]


def _is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))
