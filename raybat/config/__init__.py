"""Typed settings, their defaults, and the files that they come from. None of it needs torch."""

# ruff: noqa: F401

from raybat.config.defaults import *  # noqa: F403
from raybat.config.files import gather, read_yaml
from raybat.config.registry import METHODS
from raybat.config.settings import (
    RUNTIME_KEYS,
    SHARED_KEYS,
    Settings,
    all_keys,
    check_key,
    epsilon_reader,
    keys_read,
    make_settings,
    note_unread,
    type_of,
)
from raybat.config.values import Number, explain, flag, split_names
