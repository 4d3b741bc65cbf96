"""What each downtime feed said when it was last read, kept for the times when it cannot be."""

from broker.model.controls import Announcement
from broker.state.journal import Journal, from_note
from broker.store.changes import Saved


class Announcements:
    def __init__(self, journal: Journal, saved: Saved) -> None:
        self._journal = journal
        self.by_url = {
            url: [from_note(Announcement, each) for each in own]
            for url, own in saved.notes.get("feed", {}).items()
        }
        # By entry: the feed whose first answer it waits for. Replaced, never changed.
        self.awaited: dict[str, str] = {}

    def put(self, url: str, announcements: list[Announcement]) -> None:
        if announcements != self.by_url.get(url):
            self.by_url[url] = announcements
            self._journal.note("feed", url, announcements)

    def forget(self, url: str) -> None:
        del self.by_url[url]
        self._journal.note("feed", url, None)
