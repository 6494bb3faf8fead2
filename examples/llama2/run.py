"""Runs a llama2.c checkpoint, with run.c's flags and output."""

import argparse
import os
import sys
import time
from typing import NoReturn

from checkpoint import BadFile, read_checkpoint
from model import WEIGHT_TYPES, Model
from sampler import Sampler
from tokenizer import BOS, EOS, Tokenizer

import kgen

LARGE_FILE = 100 << 20


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        sys.exit(f"{self.format_usage()}error: {message}")


def parse(words: list[str]) -> argparse.Namespace:
    parser = Parser(description=__doc__)
    add = parser.add_argument
    add("checkpoint")
    add("-t", dest="temperature", type=float, default=1.0, help="0 is greedy; default 1")
    add("-p", dest="top_p", type=float, default=0.9, help="default 0.9")
    add("-s", dest="seed", type=int, default=0, help="default: the clock")
    add("-n", dest="steps", type=int, default=256, help="0 is the model's limit; default 256")
    add("-i", dest="prompt", type=os.fsencode)
    add("-z", dest="tokenizer", default="tokenizer.bin")
    add("-m", dest="mode", choices=["generate", "chat"], default="generate")
    add("-y", dest="system", type=os.fsencode, help="the system prompt of a chat")
    add("-w", dest="weights", choices=list(WEIGHT_TYPES), default="f32")
    return parser.parse_args(words)


def show_progress(share: float) -> None:
    bar = "#" * round(40 * share)
    print(
        f"\rloading [{bar:40}] {share:4.0%}", end="\n" * (share == 1), file=sys.stderr, flush=True
    )


def say(text: bytes) -> None:
    sys.stdout.buffer.write(text)
    sys.stdout.buffer.flush()


def ask(question: bytes) -> bytes:
    say(question)
    if not (line := sys.stdin.buffer.readline()):
        raise EOFError
    return line.removesuffix(b"\n")


def predict(model: Model, sampler: Sampler, token: int) -> int:
    likeliest = model.step(token)
    return sampler.draw(model.logits()) if sampler.temperature > 0 else likeliest


def generate(
    model: Model, tokenizer: Tokenizer, sampler: Sampler, args: argparse.Namespace
) -> None:
    token, *prompt = tokenizer.encode(args.prompt or b"")
    start, position = 0.0, 0
    for position in range(args.steps):
        if position < len(prompt):
            model.step(token)
            following = prompt[position]
        else:
            following = predict(model, sampler, token)
        if following == BOS:
            break
        say(tokenizer.decode(token, following))
        token, start = following, start or time.perf_counter()
    say(b"\n")
    if position > 0:
        print(f"achieved tok/s: {position / (time.perf_counter() - start):f}", file=sys.stderr)


def next_turn(args: argparse.Namespace, first: bool) -> bytes:
    """What the user says, in the form that Llama 2's chat models were trained on."""
    system, text = (args.system, args.prompt) if first else (b"", None)
    if system is None:
        system = ask(b"Enter system prompt (optional): ")
    if text is None:
        text = ask(b"User: ")
    preamble = b"<<SYS>>\n%s\n<</SYS>>\n\n" % system if system else b""
    return b"[INST] %s%s [/INST]" % (preamble, text)


def chat(model: Model, tokenizer: Tokenizer, sampler: Sampler, args: argparse.Namespace) -> None:
    waiting: list[int] = []
    token = following = EOS
    for position in range(args.steps):
        if token == EOS:
            try:
                waiting = tokenizer.encode(next_turn(args, first=position == 0))
            except EOFError:
                break
            say(b"Assistant: ")
        token = waiting.pop(0) if waiting else following
        following = predict(model, sampler, token)
        if following == EOS:
            say(b"\n")
        elif not waiting:
            say(tokenizer.decode(token, following))
    say(b"\n")


def main(words: list[str]) -> None:
    args = parse(words)
    try:
        sizes, arrays = read_checkpoint(args.checkpoint)
        tokenizer = Tokenizer(args.tokenizer, sizes.vocab)
        large = os.path.getsize(args.checkpoint) >= LARGE_FILE
        model = Model(sizes, arrays, args.weights, show_progress if large else lambda share: None)
    except OSError as error:
        sys.exit(f"error: cannot read {error.filename}: {error.strerror}")
    except (BadFile, kgen.ToolchainError) as error:
        sys.exit(f"error: {error}")
    if not 0 < args.steps <= sizes.length:
        args.steps = sizes.length
    top_p = args.top_p if 0 <= args.top_p <= 1 else 0.9
    sampler = Sampler(args.temperature, top_p, args.seed if args.seed > 0 else int(time.time()))
    (chat if args.mode == "chat" else generate)(model, tokenizer, sampler, args)


if __name__ == "__main__":
    main(sys.argv[1:])
