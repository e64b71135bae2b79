"""The messages that the tests of every dialect send."""

import itertools
from typing import Any

# How many tokens a cache read may fall short of what a client can work out.
SLACK_TOKENS = 16
SERIALS = itertools.count()


def user(content: Any) -> Any:
    return {"role": "user", "content": content}


def fresh_words() -> str:
    """A few tokens that no other test sends. They have the same length on every run."""
    return f"{next(SERIALS):06d}"[::-1] + " is the number of this case."


def fresh_text() -> str:
    """A few hundred tokens that no cache holds."""
    return f"{fresh_words()} " + "Keep the fire low and the kettle full. " * 30
