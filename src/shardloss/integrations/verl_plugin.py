"""Importing this module patches verl. Name it in ``VERL_USE_EXTERNAL_MODULES``."""

from shardloss.integrations.verl import patch

__all__: list[str] = []

patch()
