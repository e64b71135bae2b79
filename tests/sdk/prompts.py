"""The messages that the tests of every dialect send."""

import uuid
from typing import Any

# How many tokens a cache read may fall short of what a client can work out.
SLACK_TOKENS = 16


def user(content: Any) -> Any:
    return {"role": "user", "content": content}


def fresh_text() -> str:
    """A few hundred tokens that no cache holds."""
    return f"{uuid.uuid4()} " + "Keep the fire low and the kettle full. " * 30
