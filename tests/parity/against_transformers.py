"""Compare a running `hearth` binary with transformers in float32, through Chat Completions.

Checks SmolLM2 on prompts of up to 6,000 tokens, and tiny random Llama 3, Qwen2 and Qwen3
checkpoints. For each prompt, the token count must be equal, and the 20 likeliest tokens at each of
the first reply positions must have log-probabilities within the tolerance.
"""

import argparse
import contextlib
import json
import re
import subprocess
import tempfile
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 0.15
REPLY_TOKENS = 8
REPOSITORY = Path(__file__).resolve().parents[2]

TINY = {
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "initializer_range": 0.15,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1_000_000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 2048,
}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 10_000.0, "factor": 2.0}
TINY_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama 3": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "Llama, linear RoPE": (
        "llama",
        {"rope_parameters": LINEAR_ROPE, "attention_bias": True, "mlp_bias": True},
    ),
    "Qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "Qwen2, YaRN": ("qwen2", {"rope_parameters": YARN_ROPE}),
    "Qwen3": ("qwen3", {"head_dim": 128}),
}


@contextlib.contextmanager
def serve(binary: str, model: str) -> Iterator[str]:
    """Run `hearth up` on free ports, and yield its HTTP address."""
    with tempfile.TemporaryDirectory() as data:
        command = [binary, "up", "--model", model, "--data-dir", data, "--nvme", "0"]
        command += ["--http", "127.0.0.1:0", "--grpc", "127.0.0.1:0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                ready = (re.search(r"http=(\S+)", line) for line in server.stdout or [""])
                yield next(f"http://{found[1]}" for found in ready if found)
            finally:
                server.terminate()


def complete(url: str, model: str, messages: list[dict[str, str]]) -> Any:
    body = {"model": model, "messages": messages, "max_tokens": REPLY_TOKENS, "temperature": 0}
    body |= {"logprobs": True, "top_logprobs": 20}
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(
        f"{url}/v1/chat/completions", json.dumps(body).encode(), headers
    )
    with urllib.request.urlopen(request, timeout=600) as response:
        return json.load(response)


def ids_by_bytes(tokenizer: Any) -> dict[bytes, int]:
    """Invert a byte-level vocabulary, in which each byte is written as one printable character."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    shifted = [byte for byte in range(0x100) if byte not in printable]
    byte_of = {chr(byte): byte for byte in printable} | {
        chr(0x100 + n): byte for n, byte in enumerate(shifted)
    }
    return {
        bytes(byte_of[letter] for letter in text): token
        for text, token in tokenizer.get_vocab().items()
    }


def conversation(tokenizer: Any, tokens: int) -> list[dict[str, str]]:
    """An exchange of about this many tokens, quoted from this repository's docs and code."""
    files = [*sorted(REPOSITORY.glob("docs/*.md")), *sorted(REPOSITORY.glob("kvstore/src/**/*.rs"))]
    text = "\n".join(path.read_text() for path in files)[tokens:]
    quoted = tokenizer.decode(tokenizer.encode(text[: 8 * tokens])[:tokens])
    half = len(quoted) // 2
    return [
        {"role": "user", "content": f"Read this.\n\n{quoted[:half]}"},
        {"role": "assistant", "content": "\nNoted: caf\u00e9, \u65e5\u672c\u8a9e, \U0001f525. "},
        {"role": "user", "content": f" {quoted[half:]}\n\nWhat is it about?"},
    ]


def compare(binary: str, label: str, name: str, lengths: list[int]) -> bool:
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    token_of = ids_by_bytes(tokenizer)
    passed = True
    with serve(binary, name) as url, torch.inference_mode():
        for length in lengths:
            messages = conversation(tokenizer, length)
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)[
                "input_ids"
            ]
            answer = complete(url, name, messages)
            steps = answer["choices"][0]["logprobs"]["content"]
            reply = [token_of[bytes(step["bytes"])] for step in steps]
            logits = model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(steps)).logits[0]
            worst = max(
                abs(scored["logprob"] - expected[token_of[bytes(scored["bytes"])]].item())
                for step, expected in zip(steps, logits.log_softmax(-1), strict=True)
                for scored in step["top_logprobs"]
                if scored["bytes"]
            )
            counted = answer["usage"]["prompt_tokens"]
            print(
                f"{label}: {counted} prompt tokens (expected {len(prompt)}), largest difference {worst:.4f}"
            )
            passed &= counted == len(prompt) and worst <= TOLERANCE
    return passed


def save_tiny(folder: str, family: str, settings: dict[str, Any]) -> None:
    tokenizer = PreTrainedTokenizerFast.from_pretrained(REAL_MODEL)
    config = AutoConfig.for_model(family, vocab_size=len(tokenizer), **TINY, **settings)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    # Biases start at 0 and gains at 1, which would hide a mistake in reading them.
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the path of `hearth`")
    binary = parser.parse_args().binary

    results = [compare(binary, "SmolLM2-135M", REAL_MODEL, [10, 500, 2000, 6000])]
    for label, (family, settings) in TINY_MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            save_tiny(folder, family, settings)
            results.append(compare(binary, f"tiny {label}", folder, [10, 1500]))
    print(f"{results.count(True)} passed, {results.count(False)} failed")
    raise SystemExit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
