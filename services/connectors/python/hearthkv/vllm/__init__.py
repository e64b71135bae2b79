"""A V1 KV connector for vLLM. One copy runs in its scheduler, and one in each of its workers."""

from hearthkv.vllm.connector import HearthConnector

__all__ = ["HearthConnector"]
