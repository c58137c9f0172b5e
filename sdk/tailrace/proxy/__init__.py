"""The model proxy: foreign clients call a run's models, under its budget and on its record."""

from tailrace.proxy.access import ModelAccess, ProxiedModel
from tailrace.proxy.record import prompts_in

__all__ = ["ModelAccess", "ProxiedModel", "prompts_in"]
