"""Speculative decoding by prompt lookup: drafts come from where the last few tokens stood before.

A draft token is accepted only where the sampler picks that very token, so it never changes an answer.
"""

_MATCH_LENGTHS = (6, 3, 2)
_LONGEST_PAUSE = 16


class Drafter:
    """Drafts further while it is right, and pauses for longer each time that it is wholly wrong."""

    def __init__(self) -> None:
        # One character for each token, so that str.rfind does the searching.
        self._text = ""
        self._length = 2
        self._pause = 0
        self._next_pause = 0

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        if self._pause:
            self._pause -= 1
            return []
        text = self._text = self._text + "".join(map(chr, tokens[len(self._text) :]))
        for match in _MATCH_LENGTHS:
            if (found := text.rfind(text[-match:], 0, -1)) >= 0:
                # A match close to the end is a loop, which goes round again.
                length, following = min(self._length, limit), tokens[found + match : found + match + limit]
                return (following * length)[:length]
        return []

    def review(self, proposed: int, accepted: int) -> None:
        self._length = 2 * proposed + 1 if accepted == proposed else max(2, (proposed + accepted) // 2)
        self._pause = 0 if accepted else self._next_pause
        self._next_pause = 0 if accepted else min(_LONGEST_PAUSE, 2 * self._next_pause + 1)
