"""`events.csv`: each link that opened, closed or failed."""

from thinwire.folders import Folder
from thinwire.folders.writing import append
from thinwire.link_events import EVENTS, LinkEvent
from thinwire.spreadsheets import as_text, csv_lines


class EventsFile:
    """Events wait here until the folder is ours."""

    def __init__(self) -> None:
        self._folder: Folder | None = None
        self._waiting: list[LinkEvent] = []

    def open(self, folder: Folder) -> None:
        path, header = folder.path / EVENTS, csv_lines([LinkEvent._fields])
        earlier = path.read_bytes() if path.is_file() else b""
        folder.write(EVENTS, earlier[: earlier.rfind(b"\n") + 1] or header)  # a crash may have cut the last line short
        self._folder = folder
        self.add()

    def add(self, *events: LinkEvent) -> None:
        self._waiting += events
        if self._folder:
            append(self._folder.path / EVENTS, csv_lines(map(as_text, map(str, event)) for event in self._waiting))
            self._waiting.clear()
