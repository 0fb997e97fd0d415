"""One thread at a time uses a replica's groups, since collectives are matched by their order."""

import threading

# How long a rank waits for one of its threads to make the call that the first rank has begun.
PATIENCE_SECONDS = 2.0


class Turns:
    """A lock that its owner can pass to a chosen call. A call is known by a checksum."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._owner: int | None = None
        self._waiting: list[int] = []
        self._chosen: int | None = None

    def is_mine(self) -> bool:
        return self._owner == threading.get_ident()

    def take(self, call: int) -> bool:
        """Wait for the turn, and return whether it was passed to this call."""
        with self._changed:
            self._waiting.append(call)
            self._changed.notify_all()
            try:
                self._changed.wait_for(lambda: self._owner is None and self._chosen in (None, call))
            finally:
                self._waiting.remove(call)
            was_passed = self._chosen is not None
            self._owner, self._chosen = threading.get_ident(), None
            return was_passed

    def pass_to(self, call: int) -> bool:
        """Give the turn to the thread that makes this call, and return whether there is one."""
        main = threading.main_thread()
        is_alone = threading.current_thread() is main and all(
            thread is main or thread.daemon for thread in threading.enumerate()
        )
        with self._changed:
            patience = 0 if is_alone else PATIENCE_SECONDS
            if found := self._changed.wait_for(lambda: call in self._waiting, patience):
                self._owner, self._chosen = None, call
                self._changed.notify_all()
            return found

    def release(self) -> None:
        with self._changed:
            if self.is_mine():
                self._owner = None
                self._changed.notify_all()
