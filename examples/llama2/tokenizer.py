"""llama2.c's byte-pair tokenizer."""

import itertools
import re
import string
import struct
from pathlib import Path

from checkpoint import BadFile

BOS, EOS, FIRST_BYTE = 1, 2, 3
ENTRY = struct.Struct("<fi")
# A UTF-8 character, or a stray byte.
CHARACTER = re.compile(rb".[\x80-\xbf]{0,3}", re.DOTALL)


class Tokenizer:
    def __init__(self, path: str, vocab: int) -> None:
        """The file does not say how many tokens it holds, so `vocab` comes from the checkpoint."""
        data, at = Path(path).read_bytes(), 4
        longest = int.from_bytes(data[:at], "little", signed=True)
        self._pieces: list[bytes] = []
        self._scores: list[float] = []
        while at != len(data):
            token = len(self._pieces)
            truncated = BadFile(f"{path} is truncated: it ends inside token {token}")
            if at + ENTRY.size > len(data):
                raise truncated
            score, length = ENTRY.unpack_from(data, at)
            if not 0 <= length <= longest:
                raise BadFile(
                    f"{path} is not a llama2.c tokenizer: token {token} has {length} bytes, "
                    f"but the longest is said to have {longest}"
                )
            at += ENTRY.size + length
            if at > len(data):
                raise truncated
            self._pieces.append(data[at - length : at])
            self._scores.append(score)
        if len(self._pieces) != vocab:
            raise BadFile(
                f"{path} holds {len(self._pieces)} tokens, but the checkpoint has {vocab}; "
                "give its own tokenizer with -z"
            )
        if vocab < FIRST_BYTE + 256:
            raise BadFile(f"{path} holds {vocab} tokens, too few to have one for each byte")
        self._tokens = {piece: token for token, piece in enumerate(self._pieces)}

    def encode(self, text: bytes) -> list[int]:
        tokens = []
        for character in [b" ", *CHARACTER.findall(text)] if text else []:
            known = self._tokens.get(character)
            tokens += [FIRST_BYTE + byte for byte in character] if known is None else [known]
        while merges := [
            (at, joined)
            for at, (left, right) in enumerate(itertools.pairwise(tokens))
            if (joined := self._tokens.get(self._pieces[left] + self._pieces[right])) is not None
        ]:
            at, joined = max(merges, key=lambda merge: self._scores[merge[1]])
            tokens[at : at + 2] = [joined]
        return [BOS, *tokens]

    def decode(self, previous: int, token: int) -> bytes:
        """What run.c prints, which leaves out lone bytes that are not printable ASCII."""
        piece = self._pieces[token]
        if previous == BOS:
            piece = piece.removeprefix(b" ")
        if spelled := re.fullmatch(rb"<0x([0-9A-Fa-f]{2})>", piece):
            piece = bytes([int(spelled[1], 16)])
        return b"" if len(piece) == 1 and chr(piece[0]) not in string.printable else piece
