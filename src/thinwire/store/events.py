"""`events.csv`: a row for each `LinkEvent` at a site."""

from pathlib import Path

from thinwire.link_events import LinkEvent
from thinwire.spreadsheets import as_text, csv_lines, from_text
from thinwire.store.folder import Folder
from thinwire.store.layout import EVENTS
from thinwire.store.migrations.headers import FIRST_EVENT_COLUMNS, upgrade_events
from thinwire.store.reading import damaged, read_csv, whole_lines
from thinwire.writing import append


class EventsFile:
    """Appends events as they come. Links open before a job has taken its folder, so the first ones wait in memory."""

    def __init__(self) -> None:
        self._folder: Folder | None = None
        self._waiting: list[LinkEvent] = []

    def open(self, folder: Folder) -> None:
        path = folder.path / EVENTS
        earlier = whole_lines(path.read_bytes()) if path.is_file() else b""
        folder.write(EVENTS, upgrade_events(earlier) or csv_lines([LinkEvent._fields]))
        self._folder = folder
        self.add()

    def add(self, *events: LinkEvent) -> None:
        self._waiting += events
        if self._folder:
            append(self._folder.path / EVENTS, csv_lines(map(as_text, map(str, event)) for event in self._waiting))
            self._waiting.clear()


def read_events(folder: Path) -> list[LinkEvent]:
    path = folder / EVENTS
    header, records = read_csv(path)
    events = []
    for line, cells in records:
        is_whole = len(cells) == len(header) and FIRST_EVENT_COLUMNS <= len(cells) <= len(LinkEvent._fields)
        if not is_whole or not cells[1].isdecimal():
            raise damaged(path, f"line {line} is no event")
        time, step, *texts = cells
        events.append(LinkEvent(time, int(step), *map(from_text, texts)))
    return events
