"""Guesses that a text goes on as it did the last time that it ended in the same tokens."""

from array import array

_SHORTEST_MATCH = 3
_LONGEST_MATCH = 12


class Guesser:
    """Asks for a longer match after each miss, so it falls silent on text that does not repeat."""

    def __init__(self) -> None:
        self._match_needed = _SHORTEST_MATCH

    def draft(self, tokens: "array[int]", room: int) -> list[int]:
        text, size = tokens.tobytes(), tokens.itemsize
        # A longer match is surer, and worth a longer draft.
        for match, most in ((2 * self._match_needed, room), (self._match_needed, min(room, 2))):
            suffix = text[-match * size :]
            found = text.rfind(suffix, 0, len(text) - size)
            while found > 0 and found % size:
                found = text.rfind(suffix, 0, found + len(suffix) - 1)
            if found >= 0:
                following = found // size + match
                period = len(tokens) - following  # a loop's draft runs on into itself
                return [tokens[following + index % period] for index in range(most)]
        return []

    def learn(self, drafted: int, accepted: int) -> None:
        if accepted == drafted:
            self._match_needed = _SHORTEST_MATCH
        elif accepted == 0:
            self._match_needed = min(_LONGEST_MATCH, self._match_needed + 1)
