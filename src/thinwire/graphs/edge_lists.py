"""Edge lists as people publish them. NetworkX's own parser knows no headers or counts, and names no line."""

import csv
import re
from collections import Counter
from pathlib import Path

import networkx as nx

from thinwire.errors import InputError

Node = int | str
Lines = dict[int, list[str]]  # the cells of each line that has any, by its number

_NUMBER = r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?"
_ENDS = [("source", "target"), ("from", "to"), ("src", "dst"), ("node1", "node2"), ("start", "end")]
_WEIGHTS = ("weight", "w", "value", "cost", "distance", "length", "capacity", "bandwidth", "latency")
_LONGEST_LINE = 100_000  # that the csv module takes
_FORM = "A line holds the two ends of a link, and perhaps its weight"


def as_node(text: str) -> Node:
    """One node for 3, 3.0 and NumPy's 3.000e+00."""
    if text.isdecimal() and len(text) < 100:
        return int(text)
    return int(float(text)) if re.fullmatch(_NUMBER.replace(",", ""), text) and float(text).is_integer() else text


def parse_edge_list(text: str, path: Path, agents: int) -> nx.Graph:
    """A graph whose nodes and links carry the `line` on which they first occur, and links their `weight`."""
    lines = {number: cells for number, line in enumerate(text.split("\n"), 1) if any(cells := _cells(line))}
    if header := _take_header(lines):
        columns = _columns(header[1], f"{path}, line {header[0]}")
        for number, cells in lines.items():
            if len(cells) > len(header[1]):
                raise InputError(f"{path}, line {number}: there are more cells than the header names. {_FORM}")
            lines[number] = [cells[at] if at < len(cells) else "" for at in columns]
    else:
        lines = {number: list(filter(None, cells)) for number, cells in lines.items()}
        _take_counts(lines, path, agents)
        _require_no_neighbour_lists(lines, path)
    graph = nx.MultiGraph()
    for number, cells in lines.items():
        ends = list(map(as_node, cells[:2]))
        if len(ends) < 2 or not all(cells[:2]) or any(isinstance(end, str) and _is_number(end) for end in ends):
            raise InputError(f"{path}, line {number}: expected two agent numbers or names, not {cells[:2]}. {_FORM}")
        weighted = len(cells) > 2 and _is_number(cells[2])
        if len(cells) > 2 and not weighted and not header:
            raise InputError(f"{path}, line {number}: {cells[2]!r} is not a weight. {_FORM}. Quote names with spaces")
        graph.add_nodes_from([end for end in ends if end not in graph], line=number)
        graph.add_edge(*ends, line=number, weight=float(cells[2].replace(",", ".")) if weighted else 1)
    return graph


def _cells(line: str) -> list[str]:
    line = re.sub(r"#.*|^\s*%.*", "", line)
    line, _, attributes = line.partition("{")  # NetworkX writes them after each link, as a dictionary
    if pair := re.fullmatch(r'([\s,;"]*)(\d+)[\s"]*[\s,;][\s"]*(\d+)[\s,;"]*', line):
        cells = [""] * len(re.findall("[,;]", pair[1])) + [pair[2], pair[3]]
    elif re.match(r"\s*\d+\s+\d", line):
        cells = line.split()
    else:
        delimiter = next((mark for mark in "\t;," if mark in line.strip()), " ")
        reader = csv.reader([line[:_LONGEST_LINE].strip(" ")], delimiter=delimiter, skipinitialspace=True)
        cells = [cell.strip() for cell in next(reader, [])]
    while cells and not cells[-1]:
        cells.pop()
    weight = re.search(r"""['"]weight['"]: (?:np\.\w+\()?([-+.\de]+)""", attributes)
    return [*cells, weight[1] if weight else "1"] if cells and attributes else cells


def _take_header(lines: Lines) -> tuple[int, list[str]] | None:
    """Remove the titles and header, which name no node of another line. Return the header, if it is one."""
    seen = Counter(cell for cells in lines.values() for cell in set(cells))
    header = None
    for number, cells in list(lines.items())[:-1]:
        words = list(filter(None, cells))
        if _is_number(words[0]) or any(seen[word] > 1 for word in words[:2]):
            break
        header = number, lines.pop(number)
    widths = {len(cells) for cells in lines.values()}
    return header if header and len(header[1]) > 1 and _names_columns(header[1], widths) else None


def _names_columns(cells: list[str], widths: set[int]) -> bool:
    """Rather than being the words of a title."""
    return len(cells) in widths or any(set(ends) <= set(map(_column_key, cells)) for ends in _ENDS)


def _columns(header: list[str], where: str) -> list[int]:
    """The positions of a link's two ends, and of its weight if there is one."""
    keys = list(map(_column_key, header))
    weights = [position for position, key in enumerate(keys) if key in _WEIGHTS]
    ends = next(([keys.index(end) for end in pair] for pair in _ENDS if set(pair) <= set(keys)), None)
    ends = ends or [position for position, key in enumerate(keys) if key and position not in weights]
    if len(ends) != 2:
        raise InputError(f"{where}: which of {', '.join(header)} are a link's ends? Name them source and target")
    return ends + weights[:1]


def _take_counts(lines: Lines, path: Path, agents: int) -> None:
    """Remove the numbers of nodes and links that may come first, once they prove right."""
    counts = {}
    for number, cells in list(lines.items())[:2]:
        if len(cells) > 1 or not cells[0].isdecimal():
            break
        counts[number] = as_node(lines.pop(number)[0])
    for number, count in counts.items():
        if count not in (agents, len(lines)):
            raise InputError(
                f"{path}, line {number}: {count} is neither the number of agents ({agents:,}) nor of the links below "
                f"({len(lines):,}). Correct it, or copy the file again if it is cut off"
            )
    if counts or len(lines) < 2:
        return
    (number, cells), *others = lines.items()
    first, links = list(map(as_node, cells)), [set(map(as_node, cells[:2])) for _, cells in others]
    if first not in ([agents, len(links)], [agents, agents, len(links)]):  # the latter is Matrix Market's
        return
    nodes, ends = set().union(*links), set(first[:2])
    if (
        len(ends) == 2
        and len(cells) == len(others[0][1])
        and nodes | ends == set(range(1, agents + 1))
        and ends not in links
    ):
        raise InputError(
            f"{path}, line {number}: this may be a link, or the numbers of nodes and links. "
            "Put # before it if it counts them, or else swap its two numbers"
        )
    if nodes >= ends or len(nodes) == agents:
        del lines[number]


def _require_no_neighbour_lists(lines: Lines, path: Path) -> None:
    """Refuse a node and all its neighbours on a line, or a matrix: their further cells would pass for weights."""
    width = len(next(iter(lines.values()), []))
    pairs = {(cells[0], cell) for cells in lines.values() for cell in cells[1:]}
    mutual = (
        width > 2
        and len({cells[0] for cells in lines.values()}) == len(lines)
        and all(pair[::-1] in pairs for pair in pairs)
    )
    for number, cells in lines.items():
        if len(cells) > 1 and (len(cells) != width or len(cells) > 3 or mutual):
            raise InputError(
                f"{path}, line {number}: this may be a list of neighbours, a row of a matrix, or a damaged link. "
                f"{_FORM}. All lines must be alike; to keep more columns, add a header that names source and target"
            )


def _column_key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(_NUMBER, text))
