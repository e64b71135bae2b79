"""Time cold prefill and steady decode on any Chat Completions server, as a client sees them.

Every prompt starts with its own random words, so no two share a cached prefix. Prints one JSON
object of tokens a second. Needs only Python.
"""

import argparse
import json
import random
import statistics
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

# One token each in any common vocabulary.
WORDS = ["red", "blue", "stone", "river", "light", "house", "tree", "road", "water", "bird"]
# Even a small model answers this at length.
TASK = "Write a long, detailed essay on the history of the Roman Empire, in ten paragraphs."
DECODE_TOKENS = 96


@dataclass
class Reply:
    sent_at: float
    token_times: list[float]
    prompt_tokens: int
    output_tokens: int


@dataclass
class Server:
    url: str
    model: str

    def ask(self, words: list[str], max_tokens: int) -> Reply:
        messages = [
            {"role": "system", "content": " ".join(words)},
            {"role": "user", "content": TASK},
        ]
        body = {
            "model": self.model,
            "messages": messages,
            "max_tokens": max_tokens,
            "temperature": 0,
        }
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        headers = {"content-type": "application/json"}
        request = urllib.request.Request(
            f"{self.url}/v1/chat/completions", json.dumps(body).encode(), headers
        )
        usage: dict[str, int] = {}
        sent_at, token_times = time.perf_counter(), []
        with urllib.request.urlopen(request, timeout=900) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    usage = chunk.get("usage") or usage
                    if any(choice["delta"].get("content") for choice in chunk["choices"]):
                        token_times.append(time.perf_counter())
        return Reply(sent_at, token_times, usage["prompt_tokens"], usage["completion_tokens"])


def prefill_rate(server: Server, words: int) -> float:
    reply = server.ask(random.choices(WORDS, k=words), 1)
    return reply.prompt_tokens / (reply.token_times[0] - reply.sent_at)


def decode_rate(server: Server, prompts: list[list[str]]) -> float:
    """Tokens a second while every stream of the batch is running."""
    with ThreadPoolExecutor(len(prompts)) as clients:
        replies = list(clients.map(lambda words: server.ask(words, DECODE_TOKENS), prompts))
    start = max(reply.token_times[0] for reply in replies)
    end = min(reply.token_times[-1] for reply in replies)
    tokens = sum(start < at <= end for reply in replies for at in reply.token_times)
    if tokens < len(prompts) * DECODE_TOKENS / 4:
        raise SystemExit(
            f"the replies hardly overlapped: {[reply.output_tokens for reply in replies]} tokens"
        )
    return tokens / (end - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8080")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--prefill", type=int, nargs="*", default=[512, 2048, 6000], help="prompt lengths"
    )
    parser.add_argument(
        "--batch", type=int, nargs="*", default=[1, 8], help="batch sizes for decode"
    )
    parser.add_argument("--context", type=int, default=2048, help="the prompt length for decode")
    parser.add_argument("--repeats", type=int, default=3, help="the median is reported")
    args = parser.parse_args()

    server = Server(args.url, args.model)
    framing = server.ask(random.choices(WORDS, k=100), 4).prompt_tokens - 100
    rates = {}
    for tokens in args.prefill:
        runs = [prefill_rate(server, tokens - framing) for _ in range(args.repeats)]
        rates[f"prefill_{tokens}"] = round(statistics.median(runs), 1)
    for batch in args.batch:
        prompts = [random.choices(WORDS, k=args.context - framing) for _ in range(batch)]
        for words in prompts:
            server.ask(words, 1)
        runs = [decode_rate(server, prompts) for _ in range(args.repeats)]
        rates[f"decode_{batch}"] = round(statistics.median(runs), 1)
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
