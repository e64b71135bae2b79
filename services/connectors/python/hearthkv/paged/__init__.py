"""Serves an engine's paged KV cache from the pool, and knows no engine.

A `Progress` decides which pages of one request move, and a `Mover` moves them in the background.
A block holds one page of every layer of a group, from one shard.
"""

from hearthkv.paged.mover import Copier, HostCopier, Mover
from hearthkv.paged.progress import Group, Move, Naming, Progress

__all__ = ["Copier", "Group", "HostCopier", "Move", "Mover", "Naming", "Progress"]
